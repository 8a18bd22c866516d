"""The manager as a real process, with a fake loop."""

import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from modeld.bus.params import Params
from modeld.bus.sockets import Sockets
from modeld.live.failover import Offer
from modeld.live.manager.protocol import LoadFailed, Notice, Outcome, Progress, Refusal, Serving, Start
from modeld.models.model_files import SAMPLE
from modeld.selection import prune, read_choice, select, update_choice
from modeld.store import keys
from modeld.store.catalogs import Catalogs, read_catalog
from modeld.store.operation import Operation
from modeld.store.store import Store
from modeld.util.files import lock
from tests.support.fake_loop import FakeLoop, eventually, tiny_model
from tests.support.hub import flip_bit, sha256
from tests.support.processes import children, title
from tests.support.stage import Consumer

FILE = "driving_supercombo.onnx"
LOCAL = Offer("start", "sample", SAMPLE, (), False)


@pytest.fixture
def hub(hub):
    hub.add_model("usual", {FILE: tiny_model(0)})
    hub.add_model("other", {FILE: tiny_model(1)})
    return hub


@pytest.fixture
def params(hub):
    return Params(hub.settings().params_root)


def started(hub, serving=None, **settings):
    return FakeLoop(Start(hub.settings(**settings), serving))


def use(hub, name):
    catalogs = Catalogs(hub.home, hub.settings().sources)
    return select(hub.settings(), catalogs.official, catalogs.find(str(name), Operation()))


def served_before(hub, name):
    """Such a model starts without a child to read its contract, which saves a test seconds."""
    request = use(hub, name)
    update_choice(hub.home, lambda choice: choice.served(request))


def announced(consumer, condition):
    while not condition(message := consumer.event("modelManagerSP").modelManagerSP):
        pass
    return message


def test_the_default_is_awaited_then_replaced_and_the_choice_outlives_the_params(hub, params):
    hub.take_down()
    with started(hub) as loop:
        assert "answered 503" in loop.expect(Progress, "next try in", name="usual", phase="fetching").detail
        assert title(loop.process.pid) == "modeld.manager"
        hub.always = {}
        assert loop.serve(name="usual").sha256s == (sha256(tiny_model(0)),)
        assert "503" not in loop.heard[-2].detail
        assert "compiling" not in [message.phase for message in loop.heard if isinstance(message, Progress)]

        params.put(keys.RUNNER_CACHE, b"1")
        request = use(hub, "other")
        assert request == keys.request_of(params.get(keys.ACTIVE_BUNDLE))
        loop.expect(Progress, request=request, phase="compiling")
        assert (loop.serve(request=request).path / FILE).read_bytes() == tiny_model(1)
        assert params.get(keys.RUNNER_CACHE) is None

        params.remove(keys.ACTIVE_BUNDLE)  # as openpilot does to keys that it does not know
        loop.expect(Notice, "the choice stays")
    hub.take_down()
    with started(hub) as loop:
        loop.serve(name="other")
        params.put(keys.RUNNER_CACHE, b"2")  # as the forks ask for the built-in model
        loop.expect(Progress, name="usual")


def test_a_restart_comes_up_on_the_last_model_that_served_well(hub):
    served_before(hub, "usual")
    with started(hub) as loop:
        good = loop.serve(name="usual")
    served_before(hub, "other")
    with started(hub) as loop:
        loop.send(Outcome(loop.serve(name="other"), "reverted", "it gave NaN", good))
        loop.expect(Notice, "other are sound")
    with started(hub) as loop:
        loop.serve(name="usual")

    hub.add_model("absent", {FILE: tiny_model(2)})
    request = use(hub, "absent")
    hub.take_down()
    with started(hub) as loop:
        loop.expect(Notice, "absent is not here yet")
        loop.serve(name="usual")
        loop.expect(Progress, "503", request=request)


def test_a_restarted_manager_does_not_replace_a_named_model_because_of_a_refusal(hub):
    start, request = Start(hub.settings(), LOCAL), use(hub, "other")
    update_choice(hub.home, lambda choice: choice.failed(request))
    with FakeLoop(start) as loop:
        Params(hub.settings().params_root).put(keys.DOWNLOAD_INDEX, b"rubbish")
        loop.expect(Refusal, "rubbish")
        assert not any(isinstance(message, Progress) for message in loop.heard)


def test_a_stored_choice_that_fails_at_the_start_gives_way(hub, tmp_path):
    served_before(hub, "usual")
    use(hub, tmp_path / "deleted.onnx")
    with started(hub) as loop:
        loop.expect(Refusal, "deleted.onnx")
        loop.serve(name="usual")


def test_a_starting_model_leaves_the_stored_choice_alone_and_is_not_pruned(hub):
    hub.add_model("third", {FILE: tiny_model(2)})
    chosen = use(hub, "other")
    with started(hub, model="third") as loop:
        offer = loop.expect(Offer, name="third")
        assert prune(hub.settings(), read_catalog(hub.catalog)).models == []
        loop.send(Outcome(offer, "serving", "", offer))
    assert [selection.request for selection in read_choice(hub.home).candidates(None)] == [chosen]


def test_rubbish_is_reported_and_changes_nothing_and_a_local_start_stays_off_the_network(hub, params):
    use(hub, "other")
    with started(hub, LOCAL, model="sample", check_interval=0.05) as loop:
        rubbish = {keys.DOWNLOAD_INDEX: b"-1", keys.DOWNLOAD_REF: b"nonesuch", keys.CLEAR_CACHE: b"yes"}
        for key, value in (rubbish | {keys.ACTIVE_BUNDLE: b"\x1b[2J{"}).items():
            params.put(key, value)
            assert loop.expect(Refusal, name=key, request=keys.request_of(value)).reason.isprintable()
    assert {type(message) for message in loop.heard} == {Refusal}
    assert {key: params.get(key) for key in rubbish} == rubbish
    assert read_choice(hub.home).candidates(None)[0].model.name == "other"
    assert not hub.requests


def test_a_download_request_from_its_cancel_to_its_success(hub, params, bus):
    ref = hub.add_bundle("Zero", {FILE: tiny_model(2)})
    hub.add_bundle("Broken", {FILE: b"not a model"}, display_name="\0\n\N{NO-BREAK SPACE}")
    hub.faults["first"] = ["stall"]
    with started(hub, LOCAL) as loop, Sockets(bus) as sockets:
        consumer = Consumer(sockets, ["modelManagerSP"])
        assert announced(consumer, lambda message: True).activeBundle.internalName == "sample"

        params.put(keys.DOWNLOAD_INDEX, b"0")
        request = loop.expect(Progress, FILE, name="sp-zero", phase="fetching").request
        message = announced(consumer, lambda message: message.selectedBundle.models)
        assert (message.selectedBundle.ref, message.selectedBundle.status) == (ref, "downloading")
        assert [bundle.internalName for bundle in message.availableBundles] == ["Zero", "Broken", "usual", "other"]
        eventually(lambda: hub.partial(tiny_model(2)).stat().st_size)
        params.remove(keys.DOWNLOAD_INDEX)
        loop.expect(Refusal, request=request, reason="cancelled")
        announced(consumer, lambda message: message.selectedBundle.status == "failed")
        hub.released.set()

        params.put(keys.DOWNLOAD_INDEX, b"1\n")
        loop.expect(Refusal, "SHA-256 is right, so it is not downloaded again", name="sp-broken")
        eventually(lambda: params.get(keys.DOWNLOAD_INDEX) is None)
        assert params.get(keys.ACTIVE_BUNDLE) is None

        params.put(keys.DOWNLOAD_REF, ref.encode())
        offer = loop.serve(name="sp-zero")
        eventually(lambda: params.get(keys.DOWNLOAD_REF) is None)
        assert keys.request_of(bundle := params.get(keys.ACTIVE_BUNDLE)) == offer.request
        assert json.loads(bundle)["ref"] == ref
        assert hub.asked("first")[-1][2], "it did not resume"
        message = announced(consumer, lambda message: message.selectedBundle.status == "downloaded")
        progress = message.selectedBundle.models[0].artifact.downloadProgress
        assert (progress.status, progress.progress) == ("downloaded", 100)
        announced(consumer, lambda message: message.activeBundle.ref == ref)

        params.put(keys.CLEAR_CACHE, b"1")
        loop.expect(Notice, "removed sp-broken,")
    assert params.get(keys.CLEAR_CACHE) is None


def test_neither_a_hung_compiler_nor_a_stalled_download_nor_a_held_lock_delays_a_newer_request(hub, params):
    def compilers():
        return [child for child in children(loop.process.pid) if title(child) == "modeld.compile"]

    hub.faults["first"], hub.always["first"] = [None], "stall"
    with started(hub, LOCAL, download_timeout=3600) as loop:
        loop.expect(Progress, request=use(hub, "other"), phase="compiling")
        eventually(compilers)
        os.kill(compiler := compilers()[0], signal.SIGSTOP)
        assert os.getpriority(os.PRIO_PROCESS, compiler) == 19

        loop.expect(Progress, request=use(hub, "usual"), phase="fetching")
        eventually(lambda: not Path(f"/proc/{compiler}").exists())
        with lock(hub.home / "store" / "locks" / "choice"):
            for name in ("other", "usual"):
                params.put(keys.ACTIVE_BUNDLE, json.dumps({"ref": name}).encode())
                loop.expect(Progress, request=keys.request_of(params.get(keys.ACTIVE_BUNDLE)))


def test_a_restarted_manager_takes_up_what_was_selected_meanwhile(hub, tmp_path, params):
    (big := tmp_path / f"big_{FILE}").write_bytes(tiny_model(1))
    start = Start(hub.settings(model="sample"), LOCAL)
    request = use(hub, big)
    with FakeLoop(start) as loop:
        offer = loop.expect(Offer, request=request, path=big, big=True)
        loop.send(Serving(big=False, big_coming=True, chestnut_present=True))
        eventually(lambda: params.get(keys.BIG_LOADING) == b"1")
        loop.send(Outcome(offer, "serving", "", offer))
        loop.send(Serving(big=True, chestnut_present=True))
        eventually(lambda: (params.get(keys.BIG_LOADING), params.get(keys.BIG_ACTIVE)) == (b"0", b"1"))
        loop.send(Serving(big=False, chestnut_present=True))
        eventually(lambda: params.get(keys.BIG_ACTIVE) == b"0")
        loop.send(Serving(big=True, big_coming=True, chestnut_present=False))
        eventually(lambda: (params.get(keys.BIG_LOADING), params.get(keys.BIG_ACTIVE)) == (None, None))
        loop.send(LoadFailed(offer, "it is gone"))
        loop.expect(Notice, "used in place")
    assert read_choice(hub.home).previous.model.name == "sample"


def test_damage_is_repaired_in_the_background_or_given_up_after_one_try(hub):
    served_before(hub, "usual")
    blob = hub.blob(tiny_model(0))
    with started(hub, check_interval=0.05) as loop:
        offer = loop.serve()
        for damage, fault in ((flip_bit, "wrong SHA-256"), (Path.unlink, "missing")):
            damage(blob)
            loop.expect(Notice, fault)
            loop.expect(Notice, "usual is repaired")
            assert (offer.path / FILE).read_bytes() == tiny_model(0)
        assert len(hub.asked("first")) == 3

        hub.objects.clear()
        blob.unlink()
        loop.expect(Notice, "could not be repaired")
        loop.send(LoadFailed(offer, "it is gone"))
        loop.send(LoadFailed(LOCAL, "this one's answer shows that the other was heard"))
        loop.expect(Notice, "used in place")
    assert len(hub.asked("first")) == 4


def test_beside_a_fork_its_keys_are_only_read_until_damage_calls_for_a_download(hub, params, bus):
    ref = hub.add_bundle("Theirs", {FILE: tiny_model(2)})
    theirs = {keys.ACTIVE_BUNDLE: json.dumps({"ref": ref, "index": 7, "internalName": "Theirs"}).encode()}
    theirs |= {keys.RUNNER_CACHE: b"1", keys.CLEAR_CACHE: b"1", keys.DOWNLOAD_INDEX: b"3"}
    for key, value in theirs.items():
        params.put(key, value)
    with started(hub, fork_manager=True) as loop:
        offer = loop.serve(name="sp-theirs")
        assert {path.name: path.read_bytes() for path in params.folder.iterdir()} == theirs
        assert not list(Path(bus.folder).iterdir())

        params.remove(keys.DOWNLOAD_INDEX)
        os.truncate(hub.blob(tiny_model(2)), 100)
        loop.send(LoadFailed(offer, "it is truncated"))
        loop.expect(Notice, "sp-theirs is repaired")

        params.remove(keys.ACTIVE_BUNDLE)
        loop.expect(Progress, name="usual")
    assert (params.get(keys.DOWNLOAD_INDEX), params.get(keys.DOWNLOAD_REF)) == (b"7", ref.encode())
    assert params.get(keys.RUNNER_CACHE) == b"1"
    assert not hub.asked("catalog")


@pytest.mark.parametrize("restarted", [False, True])
def test_the_last_proved_model_comes_back_after_two_bad_choices(hub, restarted):
    hub.add_model("third", {FILE: tiny_model(2)})
    served_before(hub, "usual")
    with ExitStack() as stack:
        loop = stack.enter_context(started(hub))
        good = loop.serve(name="usual")
        for name in ("other", "third"):  # each takes over while no frames come
            bad = loop.expect(Offer, request=use(hub, name))
            loop.send(Outcome(bad, "serving", "", bad))
        if restarted:
            stack.close()
            loop = stack.enter_context(started(hub, bad))
        loop.send(Outcome(bad, "failing", "", bad))
        assert loop.expect(Offer) == good
    assert read_choice(hub.home).candidates(None)[0].request == good.request


def test_a_restarted_manager_resumes_or_refuses_each_pending_request(hub):
    resumed = use(hub, "other")
    pending = (("cancelled-download", "sp-zero"), (resumed, "other"))
    with FakeLoop(Start(hub.settings(), LOCAL, since_ns=0, pending=pending)) as loop:
        loop.expect(Refusal, request="cancelled-download", name="sp-zero")
        loop.expect(Offer, request=resumed)
    assert [message.request for message in loop.heard if isinstance(message, Refusal)] == ["cancelled-download"]


# Makes the manager's compiles fail, once for each line in the file that FAULTS names.
FAULTY = """
import errno, os, pathlib, signal
if "modeld.manager" in pathlib.Path(f"/proc/{os.getppid()}/cmdline").read_text():
    from modeld.util.errors import DeviceError, ModeldError
    from modeld.engines import factory

    def build(*arguments, real=factory.build):
        fault, _, rest = (file := pathlib.Path(os.environ["FAULTS"])).read_text().partition(" ")
        file.write_text(rest)
        if fault == "gpu":
            raise DeviceError("CUDA_ERROR_OUT_OF_MEMORY")
        if fault == "disk":
            raise ModeldError("cannot use the cache") from OSError(errno.ENOSPC, "No space left on device")
        if fault == "kill":
            signal.raise_signal(signal.SIGKILL)
        return real(*arguments)

    factory.build = build
"""


def test_a_passing_fault_is_retried_and_never_condemns_a_model(hub, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTY)
    (faults := tmp_path / "faults").write_text("disk kill gpu gpu gpu")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("FAULTS", str(faults))
    with started(hub, LOCAL) as loop:
        loop.expect(Progress, "cannot use the cache; next try in", request=use(hub, "other"), phase="compiling")
        loop.expect(Refusal, "CUDA_ERROR_OUT_OF_MEMORY")
        assert faults.read_text() == "gpu"
        loop.expect(Offer, request=use(hub, "other"))
    assert read_choice(hub.home).rejected == ()


def test_the_files_of_every_model_with_a_worker_are_kept(hub):
    hub.add_model("third", {FILE: tiny_model(2)})
    store, entry = Store(hub.home, hub.settings().sources), read_catalog(hub.catalog).get("third")
    store.install(entry, Operation())
    with started(hub, LOCAL) as loop:
        for in_use, pruned in (([Offer("old", "third", store.folder(entry))], []), ([], ["third"])):
            loop.send(Serving(big=False, in_use=(LOCAL, *in_use)))
            loop.send(LoadFailed(LOCAL, "its answer shows that the message before it was heard"))
            loop.expect(Notice, "used in place")
            assert prune(hub.settings(), read_catalog(hub.catalog)).models == pruned


def test_a_request_whose_earlier_offer_fails_while_it_is_prepared_again_is_ended(hub):
    hub.always["first"], request = "stall", use(hub, "other")
    with FakeLoop(Start(hub.settings(), LOCAL, since_ns=0, pending=((request, "other"),))) as loop:
        loop.expect(Progress, request=request)
        loop.send(Outcome(Offer(request, "other", hub.home), "refused", "it gave NaN", LOCAL))
        loop.expect(Refusal, request=request, reason="it gave NaN")


def test_going_back_just_as_the_newer_model_takes_over_still_goes_back(hub, params):
    served_before(hub, "usual")
    with started(hub) as loop:
        usual, bundle = loop.serve(name="usual"), params.get(keys.ACTIVE_BUNDLE)
        other = loop.expect(Offer, request=use(hub, "other"))
        params.put(keys.ACTIVE_BUNDLE, bundle)
        loop.expect(Refusal, "went back", request=other.request)
        loop.send(Outcome(other, "serving", "", other))
        loop.expect(Progress, request=usual.request)
