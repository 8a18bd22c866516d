"""Keeps frames coming to a daemon until it has said or done something."""

import itertools
import time

from modeld.bus.sockets import receive
from modeld_msgs import decode
from tests.support.processes import TIMEOUT_S
from tests.support.stage import Consumer


class Watcher:
    def __init__(self, sockets):
        self._subscribers = Consumer(sockets, ["modelV2", "modeldStatus"]).subscribers
        self._numbers = itertools.count(100)

    def until(self, condition, send):
        """`send` is given one number after another, at a camera's pace or as fast as frames are served."""
        self.models, self.summaries, end_s = [], [], time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < end_s, (len(self.models), self.summaries)
            send(next(self._numbers))
            self._subscribers["modelV2"].poll(50)
            self.models += self._drain("modelV2")
            self.summaries += [event.modeldStatus.summary for event in self._drain("modeldStatus")]
            time.sleep(0.02)  # the pace, which keeps a test that waits for the clock from using a whole core
        return self.models

    def until_it_says(self, text, send, models=0):
        """In its status, and until it has published that many frames."""
        return self.until(
            lambda: any(text in summary for summary in self.summaries) and len(self.models) >= models, send
        )

    def until_it_is_well(self, send):
        self._drain("modeldStatus")

        def well():
            serving = self.summaries and self.summaries[-1].startswith("serving")
            return serving and self.models and self.models[-1].valid

        return self.until(well, send)[-1].modelV2

    def _drain(self, service):
        return [decode(data) for data in iter(lambda: receive(self._subscribers[service]), None)]
