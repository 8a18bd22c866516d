"""What the parts of the manager share, and all their writing."""

from collections.abc import Callable
from functools import partial

from modeld.bus.params import Params
from modeld.core.errors import printable
from modeld.service.manager.jobs import Jobs
from modeld.service.manager.protocol import Notice, Refusal, ToLoop
from modeld.settings import Settings
from modeld.store.catalogs import Catalogs
from modeld.store.choice import Choice, update_choice
from modeld.store.store import Store

_MAX_TEXT = 1000


class Desk:
    def __init__(self, settings: Settings, send: Callable[[ToLoop], None]) -> None:
        self.settings, self.send, self.jobs = settings, send, Jobs()
        self.params = Params(settings.params_root)
        self.store, self.catalogs = Store(settings.home, settings.sources), Catalogs(settings.home, settings.sources)
        self.catalog = self.catalogs.official
        self.online = False
        """Whether anything has called for the network. A daemon that was only given a local model stays off it."""

    def notice(self, text: str) -> None:
        self.send(Notice(printable(text[:_MAX_TEXT])))

    def refuse(self, request: str, name: str, reason: str) -> None:
        self.send(Refusal(request, name, printable(reason[:_MAX_TEXT])))

    def remember(self, change: Callable[[Choice], Choice]) -> None:
        self.write("the choice of model", partial(update_choice, self.settings.home, change))

    def remove(self, key: str, holding: bytes | None = None) -> None:
        self.write(key, partial(self.params.remove, key, holding=holding))

    def flag(self, key: str, value: bool) -> None:
        def change() -> None:
            if (self.params.get(key) == b"1") != value:
                self.params.put(key, b"1" if value else b"0")

        self.write(key, change)

    def write(self, what: str, change: Callable[[], object]) -> None:
        self.jobs.write(change, lambda reason: self.notice(f"cannot write {what}: {reason}"))
