"""The loop's end of a real manager process."""

import contextlib
import sys
import time
from functools import cache

from modeld.devtools.standin import build_standin
from modeld.live.failover import Offer
from modeld.live.manager.protocol import Outcome
from modeld.util.process import Child

TIMEOUT_S = 60


@cache
def tiny_model(seed):
    return build_standin("tiny", seed=seed).SerializeToString()


def eventually(condition):
    """For a file, whose change sends no event."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline_s, "it never came about"
        time.sleep(0.01)


class FakeLoop(contextlib.AbstractContextManager):
    def __init__(self, start):
        self.serving, self.heard = start.serving, []
        self.process = Child("modeld.live.manager.process:main", "modeld.manager")
        self.send(start)

    def send(self, message):
        assert self.process.send(message)

    def expect(self, kind, text="", **fields):
        """The next message that matches. No offer may be passed over on the way."""
        while True:
            assert self.process.wait(TIMEOUT_S)
            message, _ = self.process.receive()
            assert message is not None, "the manager is gone"
            self.heard.append(message)
            fits = isinstance(message, kind) and all(getattr(message, name) == fields[name] for name in fields)
            if fits and text in str(message):
                return message
            assert not isinstance(message, Offer), message

    def serve(self, **fields):
        """Takes the next offer, and says that it took over and served well."""
        self.serving = self.expect(Offer, **fields)
        for kind in ("serving", "proved"):
            self.send(Outcome(self.serving, kind, "", self.serving))
        return self.serving

    def __exit__(self, kind, *_):
        self.process.close(0 if kind else TIMEOUT_S)
        print(*self.heard, sep="\n", file=sys.stderr)
        assert kind or self.process.exit_code == 0
