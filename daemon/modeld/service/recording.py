"""The loop's end of the fault recorder."""

from functools import partial

from modeld.bus.sockets import Poller
from modeld.bus.visionipc import StreamBuffers
from modeld.service import channel
from modeld.service.cameras import Cameras
from modeld.service.journal import Entry
from modeld.settings import Settings
from modeld.util.process import Child, RestartingChild

_STOP_S = 10.0  # to finish a file


class Recording:
    def __init__(self, settings: Settings, cameras: Cameras, poller: Poller, journal: list[Entry]) -> None:
        self._settings, self._cameras, self._journal = settings, cameras, journal
        self._mapped: list[StreamBuffers] = []
        start = partial(Child, "modeld.service.recorder:main", "modeld.recorder", niceness=5)
        self.child = RestartingChild("the fault recorder", start, self._greeting, poller)

    def flush(self) -> None:
        """What a recorder that lags has no room for is lost, and it notices that."""
        if (
            (streams := self._cameras.streams) != self._mapped
            and self.child.send(channel.Attach())
            and all(self.child.send(channel.Map(buffers), buffers.descriptors) for buffers in streams)
        ):
            self._mapped = streams
        for entry in self._journal:
            self.child.send(entry)
        self._journal.clear()

    def close(self) -> None:
        self.child.close(_STOP_S)

    def _greeting(self) -> Settings:
        self._mapped = []
        return self._settings
