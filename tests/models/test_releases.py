"""Which rules a model's files get, and what the user is told about that."""

import json
import re
import shutil
from dataclasses import replace

import onnx
import pytest
from typer.testing import CliRunner

from modeld.cli.app import app_for
from modeld.core.behaviour import VERSIONS, Behaviour, overridden
from modeld.core.inputs import Signal
from modeld.devtools.standin.builder import Builder
from modeld.models import reader
from modeld.models.declaration import encode_slices
from modeld.models.families import TensorSpec
from modeld.models.reader import read_contract
from modeld.util.errors import InputError
from tests.support.data import ROOT, golden
from tests.support.recordings import write_video

CD210_MERGED = {"driving_supercombo.onnx": "659727c4d4839adc4992a254409a54259a8756a743f2d567bf5fdc6579f8009b"}
REBELLIOUS_HOPE = {"driving_supercombo.onnx": "433f85f956837606ad1f1cbee4aa7e2158ad23c768dea914b20436c97232741b"}


def hashes_of(release):
    return {network["file"]: network["real_sha256"] for network in golden(f"releases/{release}")["networks"]}


@pytest.fixture
def with_hashes(monkeypatch):
    """The real files cannot be had, so a stand-in is given their hashes once it has been read."""

    def pretend(hashes):
        def declared(path, cache, read=reader._declaration):
            graph = read(path, cache)
            return replace(graph, sources=(graph.sources[0]._replace(sha256=hashes[path.name]),))

        monkeypatch.setattr(reader, "_declaration", declared)

    return pretend


def test_the_docs_table_is_the_codes():
    text = (ROOT / "docs" / "behaviour.md").read_text()
    table = re.search(r"^\| Rule \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    (_, *names), _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    assert names == list(VERSIONS)
    assert {row[0] for row in rows} == Behaviour().settings.keys() - {"version", "frame_skip", "old_fields"}
    documented = Behaviour()
    for column, name in enumerate(names, 1):
        documented = overridden(documented, {row[0]: row[column] for row in rows if row[column]})
        assert replace(documented, version=name) == VERSIONS[name]
    assert all(f"| `{key}` | " in text for key in Behaviour().settings.keys() - {"version"})


@pytest.mark.parametrize(
    ("name", "assumed", "others"),
    [
        ("supercombo-0.9.0", "0.9.7", ()),
        ("supercombo-2024-04", "0.9.7", ()),
        ("supercombo-2024-10", "2024-10", ()),
        ("supercombo-2025", "0.9.8", ("0.9.7",)),
        ("split-2025-02", "0.9.8", ()),
        ("split-2025-03", "0.9.9", ("0.9.8",)),
        ("split-2025-07", "0.10.0", ("0.9.9",)),
        ("split-desire", "0.10.0", ()),
        ("split-2025-09", "0.11.1", ("0.11.0", "0.10.1")),
        ("split-planplus", "0.11.1,planplus=true", ("0.11.0", "0.10.1")),
        ("off-policy", "0.11.1", ()),
        ("merged", "2026-12", ("0.11.1",)),
        ("big-merged", "2026-12", ()),
        ("stateful", "2026-12", ()),
        ("driver-595", "0.10.1", ()),
    ],
)
def test_an_unknown_file_is_judged_by_its_layout(layout, name, assumed, others):
    contract = read_contract(layout(name))
    assert (str(contract.behaviour), contract.other_versions, contract.catalog_ids) == (assumed, others, ())
    assert (contract.assumption() is None) == (not others)


@pytest.mark.parametrize(
    ("name", "hashes", "assumed", "others"),
    [
        ("split-2025-03", hashes_of("0.9.8"), "0.9.9", ("0.9.8",)),
        ("split-2025-09", hashes_of("0.10.1"), "0.10.1", ()),
        ("split-2025-09", hashes_of("0.11.0"), "0.11.1", ("0.11.0",)),
        ("merged", CD210_MERGED, "0.11.1", ()),
        ("merged", REBELLIOUS_HOPE, "2026-12,lateral_smoothing=0.1", ()),
    ],
)
def test_an_official_file_is_known_by_its_hash(layout, with_hashes, name, hashes, assumed, others):
    with_hashes(hashes)
    contract = read_contract(layout(name))
    assert (str(contract.behaviour), contract.other_versions) == (assumed, others)
    assert len(contract.catalog_ids) == 1 + len(others)


def test_one_official_file_beside_another_policy_is_not_a_release(layout, with_hashes):
    with_hashes(hashes_of("0.10.1") | {"driving_policy.onnx": "0" * 64})
    assert read_contract(layout("split-2025-09")).catalog_ids == ()


@pytest.mark.parametrize(
    ("name", "hashes", "stored", "meaning"),
    [
        ("supercombo-2024-04", None, "0.9,old_fields=false", "0.9.7,line_times=false,temporal_pose=false"),
        ("supercombo-2024-10", None, "2024-10,stop_speed=plan", "2024-10,stop_speed=plan"),
        ("supercombo-2024-04", None, "2026-06", "2026-12,curvature=head,curvature_feedback=true"),
        ("split-2025-03", None, "2025-03", "0.9.9"),
        ("split-desire", None, "2025-07", "0.10.0"),
        ("split-2025-09", None, "2025-07", "0.10.1"),
        ("split-2025-09", None, "2026-01", "0.11.1"),
        ("split-planplus", None, "2026-01", "0.11.1,planplus=true"),
        ("off-policy", None, "2026-01,action_scale=fixed", "0.11.1,action_scale=fixed"),
        ("split-2025-09", hashes_of("0.11.1"), "2026-06", "2026-12"),
        ("merged", None, "2026-06", "2026-12"),
        ("merged", CD210_MERGED, "2026-06", "0.11.1"),
        ("merged", REBELLIOUS_HOPE, "2026-06,lateral_smoothing=0.1", "2026-12,lateral_smoothing=0.1"),
    ],
)
def test_an_old_name_means_the_release_that_it_was_meant_for(layout, with_hashes, name, hashes, stored, meaning):
    if hashes:
        with_hashes(hashes)
    contract = read_contract(layout(name), behaviour=stored)
    assert (str(contract.behaviour), contract.assumption()) == (meaning, None)
    assert read_contract(layout(name), behaviour=meaning).behaviour == contract.behaviour


def test_every_old_key_loads_from_a_sidecar(layout, tmp_path):
    old = {"frame_skip": 2, "lateral_smoothing": 0.2, "longitudinal_smoothing": 0.4, "action_delay": 0.1}
    old |= {"lateral_delay": "car", "action_scale": "fixed", "curvature": "head", "curvature_feedback": True}
    old |= {"stop_speed": "car", "finishing_state": False, "after_drop": "run", "old_fields": True}
    old |= {"driver_border": "fill"}
    folder = shutil.copytree(layout("split-2025-09"), tmp_path / "model")
    lines = [f"{key} = {json.dumps(value)}" for key, value in ({"format": 1, "version": "2025-07"} | old).items()]
    (folder / "behaviour.toml").write_text("\n".join(lines))
    contract = read_contract(folder)
    assert old.items() <= contract.behaviour.settings.items()
    assert (contract.behaviour.version, contract.assumption()) == ("0.10.1", None)


def test_sunnypilot_feeds_back_consecutive_curvatures(layout):
    def ages(behaviour):
        inputs = read_contract(layout("split-2025-03"), behaviour=behaviour).inputs
        return [spec.window.ages[-3:] for spec in inputs if spec.signal is Signal.CURVATURE]

    assert [*map(ages, ("0.9.9", "sunnypilot,curvature_feedback=true", "sunnypilot"))] == [[(9, 5, 1)], [(3, 2, 1)], []]


@pytest.mark.parametrize("command", ["inspect", "replay", "compare"])
def test_a_command_says_once_what_it_assumed_unless_told(layout, tmp_path, caplog, command):
    model, clip = layout("split-2025-09"), write_video(tmp_path / "clip.mp4", range(105))  # past the history
    rest = [clip, "--device", "cpu", "--out", tmp_path / "out"]
    arguments = {"inspect": [model], "replay": ["--model", model, *rest], "compare": [model, model, *rest]}[command]

    def said(*flags):
        caplog.clear()
        done = CliRunner().invoke(app_for([command]), list(map(str, [command, *arguments, *flags])))
        assert done.exit_code == 0, done.exception
        return re.findall(r"assuming behaviour.*", caplog.text + done.stdout * (command == "inspect"))

    (text,) = said("--behaviour", "lateral_smoothing=0.2")
    assert re.search(r"0\.11\.1, but 0\.11\.0 and 0\.10\.1 .*--behaviour\S* 0\.11\.0", text)
    assert said("--behaviour", "0.11.1") == []


def bare_model(path, inputs, size, metadata=None):
    b = Builder(0)
    b.op(
        "Mul", b.op("ReduceMean", next(iter(inputs)), keepdims=0), b.constant([[0] * size], "float32"), output="outputs"
    )
    ports = {name: TensorSpec(shape, "float32") for name, shape in inputs.items()}
    onnx.save(b.model(ports, {"outputs": TensorSpec((1, size), "float32")}, metadata or {}), path)
    return path


@pytest.mark.parametrize(
    ("inputs", "size"),
    [
        ({"input_imgs": (1, 12, 128, 256), "desire": (1, 8), "initial_state": (1, 512)}, 6472),
        ({"input_img": (1, 6, 160, 320), "calib": (1, 3)}, 45),
    ],
)
def test_a_model_of_0_8_is_refused_as_too_old(tmp_path, inputs, size):
    with pytest.raises(InputError, match=r"0\.8 or earlier, which is too old; use a model of 0\.9"):
        read_contract(bare_model(tmp_path / "old.onnx", inputs, size))


def test_0_9_0_has_the_heads_of_0_9_4_but_for_road_transform(layout):
    first, later = (dict(read_contract(layout(f"supercombo-0.9.{minor}")).heads) for minor in (0, 4))
    assert (first.pop("hidden_state"), later.pop("hidden_state")) == (range(5978, 6106), range(5990, 6118))
    assert first | {"road_transform": range(5978, 5990)} == later != first


def test_a_driver_file_of_fixed_offsets_is_read_by_them_even_with_a_table(tmp_path):
    inputs, table = {"input_img": (1, 1382400), "calib": (1, 3)}, encode_slices({"all": slice(0, 595)})
    contract = read_contract(bare_model(tmp_path / "dm.onnx", inputs, 595, {"output_slices": table}))
    assert contract.heads["wheel_on_right"] == range(82, 83)
