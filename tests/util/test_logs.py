import logging
import os
import threading

from modeld.util import logs
from modeld.util.logs import Limiter, logging_to, repeats

log = logging.getLogger("modeld.test")


class Sink(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines, self.open, self.wrote = [], threading.Event(), threading.Semaphore(0)
        self.open.set()

    def emit(self, record):
        self.open.wait()
        self.lines.append(self.format(record))
        self.wrote.release()


def test_the_limiter_counts_what_it_withholds():
    limiter = Limiter()
    assert [limiter.admit("a", 2, now_s) for now_s in (0, 1, 2, 9, 10, 11, 12, 99)] == [0, 0, None, None, 2, 0, None, 1]
    assert limiter.admit("b", 2, 99) == 0


def test_the_limiter_is_bounded_and_keeps_a_subject_that_goes_on():
    limiter = Limiter()
    admitted = [(limiter.admit("flood", 1, 0), limiter.admit(number, 1, 0))[0] for number in range(3000)]
    assert admitted == [0] + [None] * 2999
    assert len(limiter._intervals) == logs._SUBJECTS


def test_a_subject_or_a_line_that_repeats_is_held_back(monkeypatch):
    monkeypatch.setattr(logs, "_REPEAT_AFTER_S", 1e9)
    with logging_to(sink := Sink()):
        for frame in range(100):
            log.warning("frame %d", frame, extra=repeats("frame"))
            log.info("the same")
        monkeypatch.setattr(logs, "_REPEAT_AFTER_S", 0)
        log.warning("frame 100", extra=repeats("frame"))
    assert sink.lines == ["warning: frame 0", *["the same"] * 5, "warning: frame 100 (and 99 more like it)"]


def test_lines_that_a_stalled_sink_loses_are_counted():
    with logging_to(sink := Sink()):
        sink.open.clear()
        for number in range(1500):
            log.info("%d", number)
        sink.open.set()
        for _ in range(logs._BACKLOG):
            sink.wrote.acquire()
        log.info("again")
    *kept, lost, last = sink.lines
    assert (lost, last) == (f"warning: {1500 - len(kept)} log lines were lost, because nothing read them", "again")


def test_priorities_are_for_the_journal_alone(monkeypatch):
    def lines(stream):
        monkeypatch.setenv("JOURNAL_STREAM", stream)
        with logging_to(sink := Sink()):
            log.info("<0>a")
            log.warning("b\n<0>c")
            log.error("d")
        return sink.lines

    stderr = os.fstat(2)
    assert lines(f"{stderr.st_dev}:{stderr.st_ino}") == ["<6><0>a", r"<4>warning: b\n<0>c", "<3>error: d"]
    assert lines(f"{stderr.st_dev}:{stderr.st_ino + 1}")[-1] == "error: d"
