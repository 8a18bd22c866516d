import bz2
import contextlib
import random

import pytest
import zstandard

from modeld.recordings import logs
from modeld.recordings.base import Diagnostics
from modeld.recordings.logs import read_log
from modeld.util.errors import InputError
from modeld_msgs import encode

MESSAGES = [encode("carState", {"vEgo": random.Random(n).random()}, time_ns=n) for n in range(20_000)]
WHOLE = b"".join(MESSAGES)
formats = pytest.mark.parametrize("compress", [bytes, zstandard.compress, bz2.compress], ids=["plain", "zstd", "bzip2"])


def read(tmp_path, data):
    (path := tmp_path / "rlog.zst").write_bytes(data)
    return list(read_log(path, diagnostics := Diagnostics())), diagnostics.warnings


@formats
def test_the_content_decides_the_format(tmp_path, compress):
    assert read(tmp_path, compress(WHOLE[:5000]) + compress(WHOLE[5000:])) == (MESSAGES, [])


@formats
def test_a_cut_log_keeps_its_start_and_warns_once(tmp_path, compress):
    data = compress(WHOLE) if compress is not bz2.compress else bz2.compress(WHOLE, 1)  # only whole blocks can be read
    messages, (warning,) = read(tmp_path, data[: len(data) * 3 // 4 + 1])
    assert 5000 < len(messages) < len(MESSAGES)
    assert messages == MESSAGES[: len(messages)]
    assert f"using the {len(messages)} messages" in warning


def test_zeros_after_a_power_cut_end_the_log(tmp_path):
    messages, (_,) = read(tmp_path, WHOLE + bytes(4096))
    assert messages == MESSAGES


@pytest.mark.parametrize("data", [b"", b"<html>", b"BZh9 rubbish", b"\x28\xb5\x2f\xfd rubbish"])
def test_what_is_no_log_is_refused(tmp_path, data):
    with pytest.raises(InputError, match="not a usable log"):
        read(tmp_path, data)


def test_a_bomb_is_refused_at_the_limit(tmp_path):
    with pytest.raises(InputError, match="inflates past 512 MiB"):
        read(tmp_path, zstandard.compress(bytes(64 << 20)) * 16_384)  # a terabyte


def test_a_streamed_log_has_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_MESSAGES", 100)
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 1000)
    (path := tmp_path / "rlog.zst").write_bytes(zstandard.compress(WHOLE))
    assert list(logs.stream_log(path, Diagnostics())) == MESSAGES


def test_too_many_messages_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_MESSAGES", 100)
    with pytest.raises(InputError, match="over 100 messages"):
        read(tmp_path, WHOLE)


@formats
def test_random_damage_is_never_a_crash(tmp_path, compress):
    chance, survived = random.Random(0), 0
    for _ in range(60):
        data = bytearray(compress(WHOLE[:3000]))
        data[chance.randrange(len(data))] ^= 0xFF
        with contextlib.suppress(InputError):
            survived += bool(read(tmp_path, data))
    assert survived or compress is bz2.compress  # its one block has a checksum


def test_a_cut_between_two_messages_is_noticed_too(tmp_path):
    compressor = zstandard.ZstdCompressor().compressobj()
    messages, (warning,) = read(
        tmp_path, compressor.compress(WHOLE) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    )
    assert messages == MESSAGES
    assert "cut off" in warning
