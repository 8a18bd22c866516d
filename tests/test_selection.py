import os
import random
from pathlib import Path

from modeld.selection import Choice, Selection, read_choice, update_choice
from modeld.store.entry import LocalModel


def selection(request, **fields):
    """Requests a1 and a2 are both for the model a."""
    return Selection(request=request, model=LocalModel(path=Path("/", request[0])), **fields)


def serving(*requests, after=None):
    choice = after or Choice()
    for request in requests:
        choice = choice.asked(selection(request)).served(request)
    return choice


def starts(choice, selected=None):
    return [candidate.request for candidate in choice.candidates(selected and selection(selected))]


def test_a_restart_prefers_the_params_then_the_last_choice_then_what_served():
    choice = serving("a", "b").asked(selection("c"))
    assert starts(choice) == ["c", "b", "a"]
    assert starts(choice, "d") == ["d", "b", "a"]


def test_a_request_that_failed_is_not_started_although_the_params_still_hold_it():
    assert starts(serving("a").asked(selection("b")).failed("b"), "b") == ["a"]
    assert starts(serving("a", "b").failed("b", reverted=True), "b") == ["a"]
    assert starts(serving("a1", "a2").failed("a2", reverted=True), "a2") == ["a1"]


def test_a_superseded_choice_does_not_come_back_when_the_newer_one_fails():
    choice = serving("a").asked(selection("b")).asked(selection("c"))
    assert starts(choice.failed("c"), "c") == ["a"]
    assert starts(choice.failed("c", serving="b"), "c") == ["b", "a"]


def test_one_bad_start_does_not_erase_a_model_that_served_well():
    assert starts(serving("a", "b").failed("b"), "b") == ["b", "a"]


def test_choosing_a_proved_model_again_does_not_erase_its_proof():
    assert starts(serving("a1").asked(selection("a2"))) == ["a2", "a1"]
    again = serving("a").asked(selection("b")).asked(selection("a"))  # a fork's requests have no nonce
    assert starts(again.asked(selection("c"))) == ["c", "a"]
    assert starts(again.failed("a", reverted=True).asked(selection("c"))) == ["c", "a"]


def test_rollback_passes_over_what_never_served_and_over_the_same_model():
    assert serving("a").previous is None
    assert serving("c1", "c2", after=serving("a").asked(selection("b"))).previous.request == "a"
    assert Choice().asked(selection("a")).asked(selection("b")).previous.request == "a"  # no daemon ran


def test_a_starting_model_can_be_rolled_back_to_but_is_never_the_choice():
    choice = Choice().asked(selection("a")).asked(selection("x", chosen=False)).served("x")
    assert starts(choice) == ["a"]
    assert serving("b", after=choice).previous.request == "x"


def test_whatever_is_asked_the_last_good_model_stays_needed_and_the_history_stays_short(long):
    chance, choice, good = random.Random(0), serving("a"), "a"
    for number in range(20_000 if long else 1000):
        request = f"{chance.choice('abcdefghij')}{number}"
        choice = choice.asked(selection(request))
        match chance.choice(["superseded", "superseded", "refused", "reverted", "serves"]):
            case "refused":
                choice = choice.failed(request)
            case "reverted":
                choice = choice.served(request).failed(request, reverted=True)
            case "serves":
                choice, good = choice.served(request), request
        assert good[0] in [needed.model.name for needed in choice.needed]
        assert good[0] in [candidate.model.name for candidate in choice.candidates(None)[:2]]
        assert len(choice.history) <= 16


def test_the_file_round_trips_and_a_damaged_one_is_reported(tmp_path, caplog):
    odd = Selection(request="r", model=LocalModel(path=Path(os.fsdecode(b"/caf\xe9.onnx"))))
    update_choice(tmp_path, lambda choice: choice.asked(odd))
    assert read_choice(tmp_path).history == (odd,)
    os.truncate(tmp_path / "choice.json", 20)
    assert read_choice(tmp_path) == Choice()
    assert "choice.json: it is not JSON" in caplog.text
