"""Each side against a peer written here from the protocol's byte offsets."""

import os
import socket
import struct
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from modeld.bus.camera_server import CameraServer
from modeld.bus.sockets import Sockets
from modeld.bus.visionipc import Packet, fetch_buffers, fetch_streams, list_streams, parse_packet, socket_path
from modeld.core.geometry import Stream
from modeld.core.nv12 import Nv12
from modeld.util.errors import InputError, ModeldError
from modeld_msgs import Bus
from tests.support.stage import Camera


def u64(data, offset):
    return struct.unpack_from("<Q", data, offset)[0]


def test_the_server_speaks_camerads_protocol(bus):
    with Camera(bus, {Stream.WIDE: Nv12.padded(1928, 1208)}, buffers=3) as camera, Sockets(bus) as sockets:
        packets = sockets.subscriber("frames", bus.stream_endpoint(2))
        camera.await_daemon().send(77)
        packet = packets.recv()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            client.connect(str(socket_path(bus)))
            client.send(struct.pack("<I", 2))
            records, descriptors, _, _ = socket.recv_fds(client, 4096, 10)
    assert (len(records), len(descriptors), len(packet)) == (3 * 112, 3, 48)
    assert [u64(records, 112 + offset) for offset in (0, 8, 40, 48, 56, 64, 96)] == [
        4804608,
        4804616,
        1928,
        1208,
        2048,
        2490368,
        1,
    ]
    assert [u64(packet, offset) for offset in (0, 8, 16, 24, 32)] == [
        u64(records, 88),
        0,
        77,
        3_850_000_000,
        3_868_000_000,
    ]
    assert u64(os.pread(descriptors[0], 8, 4804608), 0) == 77
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.fixture
def invalid():
    """The requests for which camerad would print "invalid buffer type"."""
    return []


@pytest.fixture
def old_server(bus, invalid):
    """A server from before 2026: 136-byte records, and by default 4 to list the streams."""
    listener, memory = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), os.memfd_create("frame")
    listener.bind(str(socket_path(bus)))
    listener.listen()

    def serve(length=560, file_size=568, streams=(0, 1), list_request=4):
        os.ftruncate(memory, file_size)
        record = bytearray(136)
        for offset, value in {0: length, 8: length + 8, 40: 20, 48: 10, 56: 32, 64: 400, 88: 5}.items():
            struct.pack_into("<Q", record, offset, value)

        def answer():
            with suppress(OSError):  # the listener was shut down
                while True:
                    with listener.accept()[0] as client:
                        if (request := struct.unpack("<i", client.recv(4))[0]) == list_request:
                            client.send(struct.pack(f"<{len(streams)}I", *streams))
                        elif request in streams:
                            socket.send_fds(client, [record, record], [memory, memory])
                        else:
                            invalid.append(request)

        threading.Thread(target=answer, daemon=True).start()
        return socket_path(bus)

    with listener:
        yield serve
        listener.shutdown(socket.SHUT_RDWR)
    os.close(memory)


@pytest.mark.parametrize(
    ("list_request", "streams", "printed"),
    [(4, (0, 2), []), (-1, (0, 2), []), (4, (0,), [2]), (-1, (0,), [2, 4])],
)
def test_camerad_prints_no_error_unless_a_camera_is_missing_and_then_only_at_first(
    old_server, invalid, list_request, streams, printed
):
    path = old_server(streams=streams, list_request=list_request)
    for _ in range(5):
        with ExitStack() as stack:
            assert tuple(each.stream for each in fetch_streams(path, (Stream.NARROW, Stream.WIDE), stack)) == streams
    assert invalid == printed


def test_the_client_reads_an_older_server(old_server):
    path = old_server()
    assert list_streams(path) == {0, 1}
    buffers = fetch_buffers(path, Stream.NARROW)
    assert (buffers.layout, buffers.server_id, [pixels.size for pixels in buffers.map()]) == (
        Nv12(20, 10, 32, 400),
        5,
        [568, 568],
    )
    buffers.close()


@pytest.mark.parametrize(("length", "file_size"), [(500, 508), (560, 100)])
def test_a_short_buffer_is_refused_before_it_is_read(old_server, length, file_size):
    with pytest.raises(InputError, match="too short for 20x10"):
        fetch_buffers(old_server(length, file_size), Stream.NARROW)


def test_packets_with_and_without_the_valid_flag():
    old = struct.pack("<QQIIQQ", 1, 2, 3, 0, 4, 5)
    assert [parse_packet(data) for data in (old, old + bytes(8), old[:-1])] == [Packet(1, 2, 3, 4, 5)] * 2 + [None]


def test_a_live_server_is_not_displaced(bus):
    with Camera(bus):
        with pytest.raises(ModeldError, match="already serves camera frames"):
            Camera(bus)
        assert list_streams(socket_path(bus)) == {0, 2}


def test_the_default_path_follows_the_prefix(monkeypatch):
    monkeypatch.setenv("OPENPILOT_PREFIX", "abc")
    assert str(socket_path(Bus())) == "/tmp/abc_visionipc_camerad"


def test_a_server_that_is_interrupted_before_it_is_entered_leaves_no_file(bus):
    with Sockets(bus) as sockets:
        server = CameraServer(sockets, {Stream.NARROW: Nv12.packed(64, 40)})
    assert list(Path(bus.folder).iterdir()) == []
    server.__exit__(None, None, None)
