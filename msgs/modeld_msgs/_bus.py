"""Where each service lives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from modeld_msgs._services import SERVICES

_FIRST_PORT, _PORT_COUNT = 8023, 57512
_FIRST_STREAM_PORT = 9000
_MASK = 2**64 - 1


def _fnv1a(name: bytes) -> int:
    digest = 0xCBF29CE484222325
    for byte in name:
        digest = (digest ^ byte) * 0x100000001B3 & _MASK
    return digest


def _std_hash(name: bytes) -> int:
    """`std::hash` of a string in 64-bit libstdc++: MurmurHash64A with a fixed seed."""
    factor = 0xC6A4A7935BD1E995

    def mix(value: int) -> int:
        value = value * factor & _MASK
        return value ^ value >> 47

    digest = 0xC70F6907 ^ len(name) * factor & _MASK
    for start in range(0, len(name), 8):
        word = int.from_bytes(name[start : start + 8], "little")
        digest = (digest ^ (mix(word) * factor if start + 8 <= len(name) else word)) * factor & _MASK
    return mix(digest ^ digest >> 47)


@dataclass(frozen=True)
class Bus:
    """The endpoints of one bus. The defaults are openpilot's, on loopback."""

    address: str = "tcp://127.0.0.1"
    """`tcp://HOST` for one port per service, or `ipc:///FOLDER` for one socket file per service."""
    port_scheme: Literal["fnv", "std"] = "fnv"
    """How a name becomes a port: `fnv` since November 2024, `std` in openpilot 0.9.7."""
    renamed: bool = False
    """Whether to use the service names of late 2026."""
    ports: Mapping[str, int] = field(default_factory=dict)
    """Ports that replace the scheme's, by service."""
    transport: Literal["zmq", "msgq"] = "zmq"
    """On `msgq`, an endpoint is the name of a queue, and the address and the ports play no part."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"tcp://[\w.-]+|ipc:///.+", self.address):
            raise ValueError(f"{self.address!r} is not a bus address; write tcp://HOST (no port) or ipc:///FOLDER")

    @property
    def folder(self) -> str | None:
        """The folder of an `ipc://` bus."""
        in_files = self.transport == "zmq" and self.address.startswith("ipc://")
        return self.address.removeprefix("ipc://") if in_files else None

    def endpoint(self, service: str) -> str:
        """What the service's publisher binds, and its subscribers connect to."""
        renamed = SERVICES[service].renamed if self.renamed and service in SERVICES else None
        name = renamed or service
        digest = (_fnv1a if self.port_scheme == "fnv" else _std_hash)(name.encode())
        return self._endpoint(name, self.ports.get(service, _FIRST_PORT + digest % _PORT_COUNT))

    def stream_endpoint(self, stream: int) -> str:
        """The same for the packets that announce a VisionIPC stream's frames."""
        name = f"visionipc_camerad_{stream}"
        return self._endpoint(name, self.ports.get(name, _FIRST_STREAM_PORT + stream))

    def _endpoint(self, name: str, port: int) -> str:
        if self.transport == "msgq":
            return name
        return f"{self.address.rstrip('/')}/{name}" if self.folder else f"{self.address}:{port}"
