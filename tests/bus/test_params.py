import errno
import os
import stat
import threading
from contextlib import closing

import pytest

from modeld.bus.params import MAX_VALUE_BYTES, Params, ParamsWatcher
from modeld.util.errors import InputError
from modeld.util.files import lock


@pytest.fixture
def params(tmp_path):
    return Params(tmp_path)


def test_the_files_are_openpilots(params, tmp_path):
    params.put("Key", b"\0value")
    assert (tmp_path / "d").is_symlink()
    assert (tmp_path / "d" / "Key").read_bytes() == b"\0value"
    assert stat.S_IMODE((tmp_path / "d" / "Key").stat().st_mode) == 0o600
    assert {path.name[:5] for path in tmp_path.iterdir()} == {"d", ".lock", ".tmp_"}
    params.remove("Key")
    params.remove("Key")
    assert params.get("Key") is None


def test_a_prefix_names_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENPILOT_PREFIX", "other")
    Params(tmp_path).put("Key", b"1")
    assert (tmp_path / "other" / "Key").read_bytes() == b"1"


def test_a_write_waits_for_openpilots_lock(params, tmp_path, monkeypatch):
    params.put("Key", b"old")
    staged = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: staged.set())
    with lock(tmp_path / ".lock"):
        (writer := threading.Thread(target=params.put, args=("Key", b"new"))).start()
        assert staged.wait(60)
        writer.join(0.05)
        assert params.get("Key") == b"old"
    writer.join()
    assert params.get("Key") == b"new"


def test_a_failed_write_leaves_the_old_value_and_no_temporary_file(params, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    params.put("Key", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        params.put("Key", b"new")
    with pytest.raises(InputError, match="limit of 16 MiB"):
        params.put("Key", bytes(MAX_VALUE_BYTES + 1))
    assert params.get("Key") == b"old"
    assert not list(tmp_path.glob(".tmp_value_*"))


def test_a_conditional_removal_spares_a_newer_value(params):
    params.put("Key", b"newer")
    params.remove("Key", holding=b"older")
    assert params.get("Key") == b"newer"


@pytest.mark.parametrize("key", ["", "../Key", "a/b", ".lock", "Key\n", "K" * 300])
def test_a_key_cannot_name_another_place(params, key):
    with pytest.raises(InputError, match="is not a key"):
        params.put(key, b"1")


@pytest.mark.parametrize("inotify", [True, False], ids=["inotify", "polling"])
def test_every_kind_of_change_is_noticed_once(params, monkeypatch, inotify):
    def exhausted():
        raise OSError(errno.EMFILE, "Too many open files")

    def after(change):
        change()
        watcher.wait(0.001)
        changes = watcher.changes()
        assert watcher.changes() == {}
        return {key: value.error or value.data for key, value in changes.items()}

    if not inotify:
        monkeypatch.setattr("modeld.bus.params.INotify", exhausted)
    with closing(ParamsWatcher(params, ["Key"])) as watcher:
        assert watcher.changes()["Key"].unset
        assert after(lambda: params.put("Key", b"0")) == {"Key": b"0"}  # the folder is made only now
        assert after(lambda: params.put("Key", b"0")) == {"Key": b"0"}
        assert after(lambda: params.put("Other", b"1")) == {}
        assert after(lambda: (params.folder / "Key").write_bytes(b"in place")) == {"Key": b"in place"}
        assert after(lambda: params.remove("Key")) == {"Key": None}
        assert after(lambda: os.mkfifo(params.folder / "Key")) == {"Key": None}
        params.remove("Key")
        assert after((params.folder / "Key").mkdir) == {"Key": "Is a directory"}


def test_the_making_of_the_folder_ends_a_wait(params):
    with closing(ParamsWatcher(params, ["Key"])) as watcher:
        assert watcher.changes()["Key"].unset
        params.put("Key", b"first")
        watcher.wait(3600)
        assert watcher.changes()["Key"].data == b"first"


def test_inotify_ends_a_wait_that_would_outlast_the_test(params):
    params.put("Key", b"old")
    with closing(ParamsWatcher(params, ["Key"])) as watcher:
        watcher.changes()
        threading.Thread(target=params.put, args=("Key", b"new")).start()
        watcher.wait(3600)
        assert watcher.changes()["Key"].data == b"new"
