"""Models as they lie on people's disks: folders, chunks, external data, sidecars, and what only looks like a model."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from modeld.engines.ort.engine import OrtEngine
from modeld.models.graph import load_graph
from modeld.models.reader import read_contract
from modeld.util.errors import InputError, ModeldError
from tests.support.frames import steps

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def output_of(*paths):
    return OrtEngine(read_contract(*paths)).step(*next(steps(1)))


def chunk(path, names):
    data = path.read_bytes()
    size = len(data) // (len(names) - 1) + 1  # the last is empty, as after an over-estimate
    for number, name in enumerate(names):
        path.with_name(path.name + name).write_bytes(data[number * size :][:size])
    path.unlink()


@pytest.fixture
def split(layout, tmp_path):
    return shutil.copytree(layout("split-2025-09"), tmp_path / "my models [new]")


@pytest.fixture
def external(standin, tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(onnx.load(standin()), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


def test_a_split_model_by_folder_by_either_file_or_under_other_names(split):
    expected, (policy, vision) = read_contract(split), sorted(split.iterdir())
    assert read_contract(policy) == read_contract(vision) == read_contract(policy, vision) == expected
    renamed = policy.rename(split / "b.onnx"), vision.rename(split / "a.onnx")
    assert read_contract(type(split)(",".join(map(str, renamed)))).sha256 == expected.sha256


def test_files_between_commas_may_be_chunked_and_a_missing_one_is_named(split):
    expected, (policy, vision) = read_contract(split).sha256, sorted(split.iterdir())
    chunk(policy, [".chunk01of02", ".chunk02of02"])
    assert read_contract(Path(f"{vision}, {policy},")).sha256 == expected
    with pytest.raises(InputError, match=r"cannot read the model absent\.onnx: No such file.*; name"):
        read_contract(Path(f"{vision},absent.onnx"))


@pytest.mark.parametrize(
    ("graph", "compiled", "driver"),
    [("driver", "driving_tinygrad.pkl", False), ("merged", "dmonitoring_model_q.dlc", True)],
)
def test_a_compiled_model_is_not_passed_over_for_the_other_kind(layout, tmp_path, graph, compiled, driver):
    shutil.copy(layout(graph), tmp_path)
    (tmp_path / compiled).touch()
    with pytest.raises(InputError, match=f"{compiled}.*use the ONNX files"):
        read_contract(tmp_path, driver=driver)
    assert read_contract(tmp_path, driver=not driver).name == layout(graph).name


def test_openpilots_own_folder(split, layout):
    for name in ("driving_vision.onnx", "driving_policy.onnx"):
        shutil.copy(split / name, split / f"big_{name}")
    shutil.copy(layout("driver"), split / "dmonitoring_model.onnx")
    for name in ("navmodel.onnx", "driving_vision_tinygrad.pkl", "._driving_vision.onnx", "README.md"):
        (split / name).write_bytes(POINTER)
    assert read_contract(split).name == "driving_vision.onnx + driving_policy.onnx"
    assert read_contract(split / "big_driving_policy.onnx").name == "big_driving_vision.onnx + big_driving_policy.onnx"
    assert read_contract(split, driver=True).name == "dmonitoring_model.onnx"
    with pytest.raises(InputError, match="pass it as --driver-model"):
        read_contract(split / "dmonitoring_model.onnx", driver=False)


@pytest.mark.parametrize("manifest", [b"3", b"\xef\xbb\xbf3\r\n", "3\r\n".encode("utf-16"), None])
def test_chunks(split, manifest):
    whole, path = read_contract(split), split / "driving_policy.onnx"
    expected = output_of(split)
    chunk(path, [f".chunk0{number}of03" for number in (1, 2, 3)])
    if manifest:
        (split / "driving_policy.onnx.chunkmanifest").write_bytes(manifest)
        path.write_bytes(POINTER)
    for name in (split, path, split / "driving_policy.onnx.chunk01of03"):
        assert read_contract(name).sha256 == whole.sha256
    np.testing.assert_array_equal(output_of(split), expected)
    (split / "driving_policy.onnx.chunk02of03").unlink()
    with pytest.raises(InputError, match=r"the chunk driving_policy\.onnx\.chunk02of03 is missing"):
        read_contract(split)


def test_starpilots_parts(split):
    whole = read_contract(split)
    chunk(split / "driving_vision.onnx", [".p00", ".p01", ".p02"])
    assert read_contract(split).sha256 == whole.sha256


def test_external_data_whole_or_chunked_is_part_of_the_model(standin, external):
    before = read_contract(external)
    assert [source.name for source in before.sources] == ["m.onnx", "m.data"]
    assert before.networks[0].inputs == read_contract(standin()).networks[0].inputs
    chunk(external.with_name("m.data"), [".chunk01of03", ".chunk02of03", ".chunk03of03"])
    np.testing.assert_array_equal(output_of(external), output_of(standin()))

    contract, part = read_contract(external), external.with_name("m.data.chunk02of03")
    part.write_bytes(part.read_bytes()[:-5000] + b"\1" + part.read_bytes()[-4999:])
    assert read_contract(external).sha256 != before.sha256
    with pytest.raises(ModeldError, match="changed while it was being loaded"):
        load_graph(contract.networks[0])
    part.write_bytes(b"")
    with pytest.raises(InputError, match=r"weights in m\.data are truncated"):
        read_contract(external)


@pytest.mark.parametrize("way", ["../m.data", "absolute", "link", "absent"])
def test_external_data_must_be_in_the_models_folder(external, tmp_path, way):
    moved, model = (
        external.with_name("m.data").rename(tmp_path / "m.data"),
        onnx.load(external, load_external_data=False),
    )
    if way == "link":
        external.with_name("m.data").symlink_to(moved)
    elif way != "absent":
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = str(moved) if way == "absolute" else way
        external.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="which is missing" if way == "absent" else "outside its folder"):
        read_contract(external)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: shutil.copy(f / "driving_policy.onnx", f / "driving_on_policy.onnx"), "both policy networks"),
        (lambda f: shutil.copy(f / "driving_vision.onnx", f / "driving_vision (1).onnx"), "both vision networks"),
        (lambda f: (f / "driving_policy.onnx").unlink(), "without its policy"),
        (lambda f: (f / "driving_policy.onnx").rename(f / "driving_off_policy.onnx"), "without its policy"),
        (lambda f: (f / "driving_vision.onnx").unlink(), "without its vision"),
        (lambda f: (f / "driving_vision.onnx.chunkmanifest").write_text("2"), "chunk01of02 is missing.*delete"),
        (lambda f: (f / "driving_vision.onnx.chunkmanifest").write_text("9" * 30), "number of chunks"),
        (lambda f: [path.rename(path.with_suffix(".pkl")) for path in list(f.iterdir())], "use the ONNX files"),
        (lambda f: [path.rename(path.with_suffix(".thneed")) for path in list(f.iterdir())], "git lfs pull"),
        (lambda f: os.mkfifo(f / "pipe.onnx"), "not a plain file"),
    ],
)
def test_a_folder_that_is_not_one_model_is_refused(split, change, message):
    change(split)
    with pytest.raises(InputError, match=message):
        read_contract(split)


def test_two_families_in_one_folder_are_refused(split, standin):
    shutil.copy(standin(), split)
    with pytest.raises(InputError, match="belong to different models"):
        read_contract(split)


def test_the_flag_counts_over_the_sidecar_and_a_version_starts_afresh(split):
    def behaviour(flag=""):
        return str(read_contract(split, behaviour=flag).behaviour)

    assert behaviour() == "0.11.1"
    (split / "behaviour.toml").write_text('format = 1\r\nversion = "0.11.0"\r\nframe_skip = 2\r\n', "utf-8-sig")
    assert behaviour() == "0.11.0,frame_skip=2"
    assert behaviour("finishing-state=False") == "0.11.0,frame_skip=2,finishing_state=false"
    assert behaviour("0.9") == "0.9.7"
    assert read_contract(split).history_steps == 50
    (split / "driving_policy.behaviour.toml").write_text("version = 0.9\nlateral_smoothing = 1")
    assert behaviour() == "0.9.7,lateral_smoothing=1.0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "upgrade modeld"),
        ('version = "v15"', r"behaviour\.toml, version cannot be 'v15'; write one of 0.9.7"),
        ("lat_smoothing = 0.1", "did you mean lateral_smoothing"),
        ("lateral_smoothing = nan", "write seconds"),
        ("frame_skip = 0", "from 1 to 20"),
        ("frame_skip = ", "not valid TOML"),
    ],
)
def test_a_bad_sidecar_is_named(split, text, message):
    (split / "behaviour.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_contract(split)


@pytest.mark.parametrize(
    "name", ["behavior.toml", "Behaviour.toml", "behaviour.toml.txt", "driving_policy.onnx.behaviour.toml"]
)
def test_a_misnamed_sidecar_is_not_passed_over(split, name):
    (split / "behaviour.toml.bak").touch()
    read_contract(split)
    (split / name).touch()
    with pytest.raises(InputError, match=rf"{name} as a sidecar.*named (driving_policy\.)?behaviour\.toml"):
        read_contract(split)


def test_onnxruntimes_refusal_gives_its_cause(standin, tmp_path):
    model = onnx.load(standin())
    model.opset_import[0].version = 99
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"m\.onnx: ONNX Runtime only .* Opset 99"):
        output_of(tmp_path / "m.onnx")


def test_any_damage_is_an_input_error_or_harmless(layout, tmp_path):
    data, chance, refused = layout("driver").read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(data[: chance.choice([len(data), chance.randrange(len(data))])])
        for _ in range(3 * bool(damaged)):
            damaged[chance.randrange(-1500, 1500) % len(damaged)] = chance.randrange(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            read_contract(tmp_path / "m.onnx")
        except InputError:
            refused += 1
    assert refused > 200
