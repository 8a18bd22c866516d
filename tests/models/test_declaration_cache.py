"""A model that is unchanged is not read again, and one that has changed in any way is."""

import os
import shutil
import subprocess
import sys

import onnx
import pytest

from modeld.models import reader
from modeld.models.model_files import ChunkedFile, FileIdentity
from modeld.models.reader import ContractReader, read_contract
from modeld.util.errors import InputError

SECOND = 1_000_000_000


@pytest.fixture
def hashed(monkeypatch):
    """The files that have been hashed. It also lets new files count as old enough to cache."""
    files, sha256 = [], ChunkedFile.sha256
    monkeypatch.setattr(ChunkedFile, "sha256", lambda file: files.append(file) or sha256(file))
    monkeypatch.setattr(reader, "old_enough", lambda *_: True)
    return files


@pytest.fixture
def model(standin, tmp_path):
    onnx.save(onnx.load(standin()), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    return path


def flip(path):
    """In place, with its size and its modification time kept."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # as for a file that is old enough
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["stateful", "off-policy", "supercombo-2023-11", "driver"])
def test_a_cached_contract_is_the_same(layout, name, tmp_path, hashed):
    first = read_contract(layout(name), home=tmp_path)
    hashed.clear()
    assert (read_contract(layout(name), home=tmp_path), hashed) == (first, [])


def test_a_cached_contract_needs_no_onnx(model, tmp_path, hashed):
    read_contract(model, home=tmp_path)
    code = "import sys, pathlib; from modeld.live.worker import read_contract; model = pathlib.Path(sys.argv[1]);"
    code += "read_contract(model, home=model.parent); print({'onnx', 'pydantic', 'tinygrad'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code, model], text=True) == "set()\n"


def test_one_reading_serves_several_behaviours(model, hashed):
    files = ContractReader(model)
    assert [files.contract(name).behaviour.version for name in ("0.9.7", "0.11.0")] == ["0.9.7", "0.11.0"]
    assert len(hashed) == 2  # the graph and its weights


def test_changed_weights_are_noticed(model, tmp_path, hashed):
    before = read_contract(model, home=tmp_path)
    flip(tmp_path / "m.data")
    assert before != read_contract(model, home=tmp_path) == read_contract(model)


def test_a_write_during_the_reading_is_noticed(model, tmp_path, hashed, monkeypatch):
    with monkeypatch.context() as patch:
        put = reader.DeclarationCache.put
        patch.setattr(reader.DeclarationCache, "put", lambda *arguments: (flip(tmp_path / "m.data"), put(*arguments)))
        before = read_contract(model, home=tmp_path)
    assert before != read_contract(model, home=tmp_path) == read_contract(model)


def test_chunks_that_appear_override_the_file(model, standin, tmp_path, hashed):
    read_contract(model, home=tmp_path)
    shutil.copy(standin(stateful=False), tmp_path / "m.onnx.chunk01of01")
    (tmp_path / "m.onnx.chunkmanifest").write_text("1")
    assert read_contract(model, home=tmp_path).family == "merged"


def test_a_file_that_has_gone_is_named(model, tmp_path, hashed):
    read_contract(model, home=tmp_path)
    (tmp_path / "m.data").unlink()
    with pytest.raises(InputError, match=r"m\.data, which is missing"):
        read_contract(model, home=tmp_path)


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:99], lambda _: "[]", lambda _: "[" * 100_000, lambda text: text.replace("2576", "2580")],
    ids=["cut", "no table", "endless", "a number changed"],
)
def test_a_damaged_entry_is_replaced(model, tmp_path, hashed, damage):
    contract = read_contract(model, home=tmp_path)
    (entry,) = tmp_path.glob("cache/declared/*")
    assert entry.write_text(damaged := damage(sound := entry.read_text()))
    assert (read_contract(model, home=tmp_path), entry.read_text(), damaged != sound) == (contract, sound, True)


def test_a_home_that_cannot_be_written_does_no_harm(model, hashed):
    assert read_contract(model, home=model) == read_contract(model)


def test_a_file_that_was_just_written_is_not_cached(model, tmp_path, monkeypatch):
    monkeypatch.setattr(reader.time, "time_ns", lambda: model.stat().st_ctime_ns + 1000)
    read_contract(model, home=tmp_path)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("modified_ns", "changed_ns", "expected"),
    [
        (9 * SECOND + 1, 9 * SECOND + 1, True),
        (1, 10 * SECOND - 1, False),
        (11 * SECOND + 1, 1, False),
        (8 * SECOND, 8 * SECOND, False),
        (6 * SECOND, 6 * SECOND, True),
    ],
    ids=["old", "just changed", "from the future", "whole seconds", "whole seconds, and old"],
)
def test_which_files_are_old_enough(modified_ns, changed_ns, expected):
    assert reader.old_enough(FileIdentity(1, 2, 3, modified_ns, changed_ns), 10 * SECOND) == expected
