import errno
import os
import random
import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from modeld.store import operation, web
from modeld.util.errors import InputError, ModeldError
from tests.support.hub import Hub, sha256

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
def test_a_bad_mirror_gives_way_to_the_next_and_its_error_shows_until_the_end(hub, pull, fault, error):
    hub.always["first"], steps = fault, []
    timeout_s = 0.2 if error == "stalled" else None
    assert (pull("one", report=steps.append, download_timeout=timeout_s) / FILE).read_bytes() == DATA
    assert any(error in step.detail for step in steps)
    assert not steps[-1].error


def test_a_redirect_is_followed_without_reading_its_endless_body(hub, pull):
    hub.always["first"] = "redirect"
    assert (pull("one") / FILE).read_bytes() == DATA
    assert [place for place, _, _ in hub.requests] == ["first", "moved"]


def test_redirects_in_a_circle_end(hub, pull):
    hub.take_down(404)
    hub.always |= {"first": "redirect", "moved": "redirect"}
    with pytest.raises(ModeldError, match="redirects without end"):
        pull("one", max_failures=1)


def test_the_batch_api_serves_what_no_mirror_has(hub, pull):
    hub.always = {"first": 404, "second": 404}
    hub.faults["batch"], hub.faults["signed"] = [503], [503]
    assert (pull("one") / FILE).read_bytes() == DATA
    assert len(hub.asked("batch")) == 3  # a link is never used twice


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("second", [None, "no ranges"])
def test_what_one_source_sent_is_kept_for_the_next(hub, pull, second, sized):
    hub.add_model("two", {FILE: DATA}, sized=sized)
    hub.always = {"first": "cut", "second": second}
    assert (pull("two") / FILE).read_bytes() == DATA
    assert spans(hub) == [None, "bytes=200000-"]


def test_an_attempt_that_fetches_more_does_not_count_as_a_failure(hub, pull):
    hub.take_down()
    hub.always["first"], hub.faults["first"] = None, ["cut"] * 5
    assert (pull("one", max_failures=2) / FILE).read_bytes() == DATA


@pytest.mark.parametrize("kept", [bytes(1000), bytes(500_000), DATA], ids=["damaged", "too long", "whole"])
def test_bytes_from_an_earlier_run_are_not_trusted_nor_held_against_a_source(hub, pull, kept):
    hub.partial(DATA).parent.mkdir(parents=True)
    hub.partial(DATA).write_bytes(kept)
    assert (pull("one") / FILE).read_bytes() == DATA
    assert {place for place, _, _ in hub.requests} == (set() if kept == DATA else {"first"})


def test_it_backs_off_until_the_network_returns(hub, pull, monkeypatch):
    def pause(_, seconds=0):
        pauses.extend([seconds] if seconds else [])
        if steps and steps[-1].failures == 8:
            hub.always = {}

    pauses, steps = [], []
    monkeypatch.setattr(operation, "FIRST_PAUSE_S", 0.5)
    monkeypatch.setattr(operation.Operation, "pause", pause)
    hub.take_down()
    assert (pull("one", max_failures=None, report=steps.append) / FILE).read_bytes() == DATA
    assert sum(pauses) == 0.5 + 1 + 2 + 4 + 8 + 16 + 30 + 30
    countdowns = [[s.retry_in_s for s in steps if s.failures == count and s.retry_in_s] for count in range(1, 9)]
    assert countdowns == [list(range(seconds, 0, -1)) for seconds in (1, 1, 2, 4, 8, 16, 30, 30)]


def test_the_wrong_file_everywhere_is_fetched_once_from_each_and_never_stored(hub, pull, store):
    hub.objects[sha256(DATA)] = DATA[::-1]
    with pytest.raises(ModeldError, match=r"cannot fetch one: .* wrong SHA-256"):
        pull("one", max_failures=None)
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


@pytest.mark.parametrize("status", [401, 403, 404, 451])
def test_a_refusal_moves_on_to_the_next_source_and_is_final(hub, pull, status):
    hub.take_down(status)
    with pytest.raises(ModeldError, match=f"answered {status}"):
        pull("one", max_failures=None)
    assert [place for place, _, _ in hub.requests] == ["first", "second", "batch"]
    hub.always |= {"batch": None, "signed": status}
    with pytest.raises(ModeldError, match="answered"):
        pull("one", max_failures=None)
    with pytest.raises(ModeldError, match=f"catalog .* answered {status}"):
        pull("sp-any")
    assert len(hub.asked("signed")) == len(hub.asked("catalog")) == 1
    del hub.always["signed"]
    assert (pull("one") / FILE).read_bytes() == DATA


def test_a_denied_pointer_is_not_taken_for_a_missing_file(hub, pull):
    ref = hub.add_bundle("B", {"driving_vision.onnx": b"vision", "driving_policy.onnx": b"policy", FILE: DATA})
    hub.faults["raw"] = [403]
    with pytest.raises(ModeldError, match=r"driving_vision\.onnx answered 403"):
        pull(ref, max_failures=None)


@pytest.fixture
def setenv(monkeypatch):
    """Sets a variable that the HTTP client reads when it is made."""

    def setenv(name, value):
        monkeypatch.setenv(name, str(value))
        web._client.cache_clear()

    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("SSL_CERT")]:
        monkeypatch.delenv(name)
    web._client.cache_clear()
    yield setenv
    web._client.cache_clear()


@pytest.fixture(params=["catalog", "pointer", "batch", "object"])
def ask(request, hub, pull):
    """Starts with each kind of request."""
    hub.add_model("unpinned", {FILE: DATA}, pinned=False)
    hub.add_bundle("B", {FILE: DATA})
    name = {"catalog": "sp-b", "pointer": "unpinned"}.get(request.param, "one")
    return lambda: pull(name, max_failures=1, **({"mirrors": ()} if request.param == "batch" else {}))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("HTTPS_PROXY", "htp://me:secret@127.0.0.1:1", r"not valid \(HTTPS_PROXY\); write a proxy as http://"),
        ("http_proxy", "http://127.0.0.1:secret", r"not valid \(http_proxy\)"),
        ("SSL_CERT_FILE", "/absent.pem", "certificates in SSL_CERT_FILE: No such file"),
        ("SSL_CERT_FILE", __file__, "certificates in SSL_CERT_FILE: .* PEM"),
    ],
    ids=["scheme", "port", "no file", "not PEM"],
)
def test_a_bad_proxy_or_certificate_variable_is_named(ask, setenv, name, value, message):
    setenv(name, value)
    with pytest.raises(InputError, match=message) as raised:
        ask()
    assert "secret" not in str(raised.value)


def test_a_proxy_that_is_down_is_named(ask, setenv):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        setenv("HTTP_PROXY", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ModeldError, match=r"through the proxy: .*refused; check HTTP_PROXY"):
            ask()


def test_a_proxy_that_wants_a_password_is_not_asked_again(hub, pull, setenv):
    setenv("HTTPS_PROXY", hub.url)
    with pytest.raises(ModeldError, match=r"through the proxy: 407 .* check HTTPS_PROXY"):
        pull("one", max_failures=None, mirrors=hub.url.replace("http", "https") + "/first/{sha256}", lfs_servers=())


class TestWithTls:
    @pytest.fixture
    def hub(self, tmp_path, monkeypatch):
        monkeypatch.setattr(operation, "FIRST_PAUSE_S", 0.001)
        command = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=hub"
        subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
        with Hub(tmp_path, tls) as hub:
            yield hub

    def test_an_untrusted_certificate_is_named_and_the_remedy_works(self, ask, setenv, tmp_path):
        with pytest.raises(ModeldError, match=r"certificate of https.* not trusted \(self.signed .* SSL_CERT_FILE"):
            ask()
        setenv("SSL_CERT_FILE", tmp_path / "cert.pem")
        assert (ask() / FILE).read_bytes() == DATA
