"""The cache and validation, with builds that take no time. tests/cli/test_compile.py has real ones."""

import io
import json
import os
import pickle
import threading

import numpy as np
import pytest

from modeld.engines.compiling import cache
from modeld.engines.compiling.artifact import ArtifactReader, ArtifactWriter
from modeld.engines.compiling.cache import ArtifactCache, recipe
from modeld.engines.compiling.validation import BrokenModel, TrialOutputs, ValidationFailed, check_reference, validate
from modeld.live.worker_client import PASSING_ERRORS
from modeld.models.model_files import ChunkedFile
from modeld.models.reader import read_contract
from modeld.util.errors import ModeldError, explain

RECIPE = {"format": 2, "tinygrad": "0.14.0", "arguments": {"floats": [39]}}


class FakeBuilds:
    def __init__(self, home):
        self.home, self.count = home, 0

    def take(self, recipe=RECIPE, *, made=None, chunked=False, during=lambda: None):
        """The number of the build that is handed out."""

        def build(descriptor, previous):
            self.count += 1
            os.write(descriptor, bytes([self.count]) * 10_000)
            during()
            return {**(made or recipe), "chunked": chunked}

        with ArtifactCache(self.home, "m.onnx", "ab" * 32, "CPU").get(recipe, build, lambda _: []).file as file:
            assert file.map().tobytes() == file[:1] * 10_000
            return file[:1][0]

    def files(self):
        return sorted(path.name for path in self.home.rglob("*") if path.is_file() and path.name != cache.LOCK)

    def one(self, pattern):
        (path,) = self.home.glob(f"cache/*/{pattern}")
        return path


@pytest.fixture
def builds(tmp_path):
    return FakeBuilds(tmp_path)


@pytest.mark.parametrize(
    ("change", "both_sides"),
    [
        ({"tinygrad": "0.15.0"}, 'tinygrad was "0.14.0" and is now "0.15.0"'),
        ({"arguments": {"floats": [40]}}, "arguments: floats was [39] and is now [40]"),
        ({"arguments": {}}, "arguments: floats was [39] and is now null"),
    ],
)
def test_a_mismatch_names_both_sides_and_replaces_the_build(builds, caplog, change, both_sides):
    assert [builds.take(), builds.take(), builds.take(RECIPE | change), builds.take(RECIPE | change)] == [
        1,
        1,
        2,
        2,
    ]
    assert both_sides in caplog.text
    assert len(builds.files()) == 2


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("*.bin", b"7", "size was 10000 and is now 1"),
        ("*.bin", b"7" * 10_000, "sha256 was"),
        ("*.bin", None, ".bin is missing"),
        ("receipt.json", b"7", "receipt is missing or damaged"),
        ("receipt.json", b"[" * 100_000, "receipt is missing or damaged"),
        ("receipt.json", json.dumps(RECIPE).encode(), "receipt is damaged"),
        ("receipt.json", json.dumps(RECIPE | {"artifact": {"file": "../x", "chunks": 0}}).encode(), "is damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_artifact_is_rebuilt_and_never_handed_out(builds, caplog, pattern, content, cause):
    builds.take()
    builds.one(pattern).unlink() if content is None else builds.one(pattern).write_bytes(content)
    assert builds.take() == 2
    assert cause in caplog.text


def test_a_build_that_does_not_fit_is_not_tried_again(builds):
    with pytest.raises(ModeldError, match=r'does not fit either: tinygrad was "9" and is now "0\.14\.0"'):
        builds.take(made=RECIPE | {"tinygrad": "9"})
    assert builds.count == 1


@pytest.mark.parametrize("failing", range(5))
def test_a_failure_at_any_point_keeps_the_previous_artifact(builds, monkeypatch, failing):
    builds.take()
    before, calls = builds.files(), iter(range(99))

    def fail_in_turn(*_):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache, "CHUNK_BYTES", 8192)
    monkeypatch.setattr(os, "fsync", fail_in_turn)
    with pytest.raises(ModeldError, match=r"No space left.*MODELD_HOME") as caught:
        builds.take(RECIPE | {"tinygrad": "1"}, chunked=True, during=fail_in_turn)
    received = pickle.loads(pickle.dumps(caught.value))  # as the loop gets it from a worker
    assert (isinstance(received, PASSING_ERRORS), explain(received)) == (True, str(caught.value))
    assert (builds.files(), builds.take()) == (before, 1)


def test_what_a_build_killed_at_its_very_end_left_is_swept(builds):
    builds.take()
    before = builds.files()
    for name in ("0123.bin", ".receipt.json.1.partial"):
        builds.one("*.json").with_name(name).touch()
    assert (builds.take(), builds.files()) == (1, before)


def test_chunks_are_mapped_as_one(builds, monkeypatch):
    monkeypatch.setattr(cache, "CHUNK_BYTES", 4096)
    assert builds.take(chunked=True) == 1
    assert builds.one("*.chunkmanifest").read_text() == "3"
    builds.one("*.chunk02of03").unlink()
    assert builds.take() == 2
    assert len(builds.files()) == 2


def test_two_at_once_build_once(builds, monkeypatch):
    waiting, results = threading.Event(), []
    rival = threading.Thread(target=lambda: results.append(builds.take()))
    monkeypatch.setattr(cache.log, "info", lambda text, *_: text.startswith("waiting") and waiting.set())
    results.append(builds.take(during=lambda: (rival.start(), waiting.wait(30))))
    rival.join()
    assert (results, waiting.is_set()) == ([1, 1], True)


def test_the_recipe_follows_what_is_compiled_and_not_the_smoothing(layout):
    def of(behaviour):
        return recipe(read_contract(layout("split-2025-09"), behaviour=behaviour), "CPU", "x", "")

    assert of("") == of("lateral_smoothing=0.7")
    assert of("")["queue_depths"] == {"narrow image": 4, "wide image": 4, "desire pulse": 99, "features": 96}
    assert all(of(change) != of("") for change in ("0.10.0", "frame_skip=2", "after_drop=run"))


def spoiled(run, at, factor):
    outputs = run.outputs.copy()
    outputs[:, at] *= factor
    return run._replace(outputs=outputs)


def test_validation_names_each_fault(layout):
    contract = read_contract(layout("off-policy"))
    outputs = np.random.default_rng(0).standard_normal((9, contract.output_size), np.float32)
    good, pose = TrialOutputs(outputs, outputs[1], {}), contract.heads["pose"]
    noisy, hidden = spoiled(good, pose, 1.1), spoiled(good, range(1576, 1576 + 990), 2)
    assert validate(noisy, noisy, good, contract, 0.2).heads["pose"] == pytest.approx(0.1)
    for runs, cause in (
        ((noisy, noisy, good), r"by 0\.1 in its pose head, over the limit of 0\.02.*--max-error"),
        ((hidden, hidden, good), "in its plan head"),
        ((spoiled(good, pose, 1 + 1e-6), good, good), "other outputs once it is reloaded"),
        ((good._replace(other_first=outputs[0]), good, good), "same output for different pictures"),
        ((good, spoiled(good, pose, np.nan), good), "non-finite output on the JIT.*--engine onnxruntime"),
    ):
        with pytest.raises(ValidationFailed, match=cause):
            validate(*runs, contract, 0.02)
    with pytest.raises(BrokenModel, match=r"non-finite output on onnxruntime.*check its export$"):
        check_reference(spoiled(good, pose, np.nan), contract)


@pytest.mark.parametrize(
    ("scene", "ours", "theirs", "passes", "words"),
    [
        ("noise", np.inf, 1, True, "on pure noise the output is not finite in float16"),
        ("noise", 50, 1, True, ""),
        ("noise", np.nan, np.nan, True, "even on onnxruntime"),
        ("night", np.nan, np.nan, True, "even on onnxruntime"),
        ("night", np.inf, 1, False, "non-finite output on night pictures"),
        ("glare", 2, 1, False, "differs from onnxruntime"),
    ],
)
def test_only_road_pictures_can_fail_a_build(layout, scene, ours, theirs, passes, words):
    contract = read_contract(layout("off-policy"))
    outputs = np.random.default_rng(0).standard_normal((9, contract.output_size), np.float32)
    build, reference = (TrialOutputs(outputs, outputs[1], {scene: outputs[:2] * factor}) for factor in (ours, theirs))
    if passes:
        warnings = validate(build, build, reference, contract, 0.02).warnings
        assert [words in warning for warning in warnings] == [True] * bool(words)
    else:
        with pytest.raises(ValidationFailed, match=words):
            validate(build, build, reference, contract, 0.02)


@pytest.mark.parametrize("position", [0, 5000, 9999])
def test_one_changed_byte_in_any_piece_is_found(builds, monkeypatch, position):
    monkeypatch.setattr(cache, "_HASHED_BYTES", 3000)
    builds.take()
    with builds.one("*.bin").open("r+b") as file:
        os.pwrite(file.fileno(), b"7", position)
    assert builds.take() == 2


@pytest.mark.parametrize("staging_bytes", [83, 4096, 1 << 20])
def test_weights_are_staged_whole_across_chunks(tmp_path, staging_bytes):
    weights = np.random.default_rng(0).integers(0, 256, 10_240, np.uint8)
    (writer := ArtifactWriter(packed := io.BytesIO())).add(weights)
    writer.finish(b"program")
    for path, span in zip(parts := [tmp_path / "a", tmp_path / "b"], (slice(3333), slice(3333, None)), strict=True):
        path.write_bytes(packed.getvalue()[span])
    device, staging = np.zeros_like(weights), np.empty(staging_bytes, np.uint8)
    with ChunkedFile(parts) as file:
        for offset, piece in (pack := ArtifactReader(file)).stream(staging):
            assert np.shares_memory(piece, staging)
            device[offset : offset + piece.size] = piece
        np.testing.assert_array_equal(device, weights)
        part = [(offset, piece.tobytes()) for offset, piece in pack.stream(staging, 3000, 999)]
        assert (part[0][0], b"".join(piece for _, piece in part)) == (0, weights[3000:3999].tobytes())
        os.truncate(parts[1], 99)
        with pytest.raises(ModeldError, match="cut short"):
            list(pack.stream(staging))


@pytest.mark.parametrize(("name", "counts"), [("a.py", True), ("a.cu", True), ("a.cuh", True), ("a.txt", False)])
def test_the_recipe_follows_our_source(standin, tmp_path, monkeypatch, name, counts):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    for folder in ("core", "models", "util"):
        (tmp_path / folder).mkdir()
    (kernels := tmp_path / "engines" / "kernels").mkdir(parents=True)
    before = recipe(contract := read_contract(standin()), "CPU", "x", "")
    (kernels / name).write_text("changed")
    assert (recipe(contract, "CPU", "x", "") != before) == counts
