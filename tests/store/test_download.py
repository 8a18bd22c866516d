import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from modeld.core.errors import ModeldError
from modeld.store import task
from tests.support.hub import sha256

DATA = random.Random(0).randbytes(400_000)
FILE = "driving_supercombo.onnx"


@pytest.fixture(autouse=True)
def model(hub):
    hub.add_model("one", {FILE: DATA})


def spans(hub):
    return [span for _, _, span in hub.asked("first", "second", "signed")]


def test_a_download_reports_its_progress_and_is_made_once(hub, pull):
    steps = []
    assert (pull("one", report=steps.append) / FILE).read_bytes() == DATA
    fractions = [step.fraction for step in steps if step.phase == "fetching"]
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1], steps[-1].phase) == (0, 1, "verifying")
    pull("one")
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (503, "answered 503"),
        (404, "answered 404"),
        ("cut", "without sending complete"),
        ("stall", "stalled"),
        ("trickle", "stalled"),
        ("endless", "sent more than the 400000 bytes"),
        ("wrong bytes", "wrong SHA-256"),
        ("login page", "web page"),
    ],
)
def test_a_bad_mirror_gives_way_to_the_next_and_its_error_stays_visible(hub, pull, fault, error):
    hub.always["first"], steps = fault, []
    timeout_s = 0.2 if error == "stalled" else None
    assert (pull("one", report=steps.append, download_timeout=timeout_s) / FILE).read_bytes() == DATA
    assert any(error in step.detail for step in steps)
    assert steps[-1].error


def test_a_redirect_is_followed_without_reading_its_endless_body(hub, pull):
    hub.always["first"] = "redirect"
    assert (pull("one") / FILE).read_bytes() == DATA
    assert [place for place, _, _ in hub.requests] == ["first", "moved"]


def test_redirects_in_a_circle_end(hub, pull):
    hub.take_down(404)
    hub.always |= {"first": "redirect", "moved": "redirect"}
    with pytest.raises(ModeldError, match="redirects without end"):
        pull("one", patience=1)


def test_the_batch_api_serves_what_no_mirror_has(hub, pull):
    hub.always = {"first": 404, "second": 404}
    hub.faults["batch"], hub.faults["signed"] = [503], [403]
    assert (pull("one") / FILE).read_bytes() == DATA
    assert len(hub.asked("batch")) == 3  # a link is never used twice


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("second", [None, "no ranges"])
def test_what_one_source_sent_is_kept_for_the_next(hub, pull, second, sized):
    hub.add_model("two", {FILE: DATA}, sized=sized)
    hub.always = {"first": "cut", "second": second}
    assert (pull("two") / FILE).read_bytes() == DATA
    assert spans(hub) == [None, "bytes=200000-"]


def test_rounds_that_get_further_cost_no_patience(hub, pull):
    hub.take_down()
    hub.always["first"], hub.faults["first"] = None, ["cut"] * 5
    assert (pull("one", patience=2) / FILE).read_bytes() == DATA


@pytest.mark.parametrize("kept", [bytes(1000), bytes(500_000), DATA], ids=["damaged", "too long", "whole"])
def test_bytes_from_an_earlier_run_are_not_trusted_nor_held_against_a_source(hub, pull, kept):
    hub.partial(DATA).parent.mkdir(parents=True)
    hub.partial(DATA).write_bytes(kept)
    assert (pull("one") / FILE).read_bytes() == DATA
    assert {place for place, _, _ in hub.requests} == (set() if kept == DATA else {"first"})


def test_it_backs_off_until_the_network_returns(hub, pull, monkeypatch):
    def pause(_, seconds=0):
        pauses.extend([seconds] if seconds else [])
        if len(pauses) == 8:
            hub.always = {}

    pauses = []
    monkeypatch.setattr(task, "FIRST_PAUSE_S", 0.5)
    monkeypatch.setattr(task.Task, "pause", pause)
    hub.take_down()
    assert (pull("one", patience=None) / FILE).read_bytes() == DATA
    assert pauses == [0.5, 1, 2, 4, 8, 16, 30, 30]


def test_the_wrong_file_everywhere_is_fetched_once_from_each_and_never_stored(hub, pull, store):
    hub.objects[sha256(DATA)] = DATA[::-1]
    with pytest.raises(ModeldError, match=r"cannot fetch one: .* wrong SHA-256"):
        pull("one", patience=None)
    assert len(spans(hub)) == 3
    assert not hub.blob(DATA).exists()
    assert store.keys() == []


def test_a_file_that_cannot_fit_is_not_begun(hub, pull, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ModeldError, match=r"no space .* `modeld models prune`"):
        pull("one")
    assert hub.partial(DATA).stat().st_size == 0


def test_a_disk_that_fills_midway_costs_nothing_once_there_is_room(hub, pull, monkeypatch):
    def write(descriptor, data, real=os.write):
        if not (room := 100_000 - os.fstat(descriptor).st_size):
            monkeypatch.setattr(os, "write", real)
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data[:room])

    monkeypatch.setattr(os, "write", write)
    assert (pull("one") / FILE).read_bytes() == DATA
    assert spans(hub) == [None, "bytes=100000-"]


def test_two_at_once_share_one_download(hub, pull):
    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(pull, ["one", "one"]))
    assert [(folder / FILE).read_bytes() for folder in folders] == [DATA, DATA]
    assert len(hub.requests) == 1


def test_a_password_in_an_address_is_not_repeated(hub, pull):
    hub.take_down()
    with pytest.raises(ModeldError, match="503") as raised:
        pull("one", mirrors=hub.url.replace("//", "//me:secret@") + "/first/{sha256}?token=secret")
    assert "secret" not in str(raised.value)
