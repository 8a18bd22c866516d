import json
import math
import shlex

import numpy as np
import pytest

from modeld.engines.compiling.tuning import _KernelSearch
from modeld.engines.tinygrad.search import Search, Space, TuningResults, warn_if_untuned
from modeld.models.reader import read_contract


def run(search, cost):
    costs = {}
    while (opts := search.propose()) is not None:
        assert opts not in costs
        costs[opts] = cost(opts)
        search.report(opts, costs[opts])
    return costs


def test_it_homes_in_on_the_optimum():
    ideal = {("UNROLL", 0): 8, ("GROUP", 0): 16, ("UPCAST", 1): 2, ("LOCAL", 1): 4, ("UPCAST", 0): 1, ("LOCAL", 0): 2}

    def cost(opts):
        amounts = {(name, axis): amount for name, axis, amount in opts}
        return 1 + sum(abs(math.log2(amounts.get(key, 1) / amount)) for key, amount in ideal.items())

    costs = run(Search([Space((256, 512), (1024,))], 200, "seed"), cost)  # of about 40,000 configurations
    assert len(costs) == 200
    assert min(costs.values()) <= 2


def test_it_ends_when_the_space_does():
    assert set(run(Search([Space((2,), ())], 100, "seed"), len)) == {(), (("UPCAST", 0, 2),), (("LOCAL", 0, 2),)}


def test_a_fast_wrong_kernel_never_wins():
    class KernelTimer:
        def results(self, binary):
            return [np.full(4, binary["value"])]

        def time(self, binary):
            return binary["seconds"]

    search = _KernelSearch(None, {"value": 1.0, "seconds": 9}, Search([Space((2,), ())], 9, ""), KernelTimer())
    for name, value, seconds in (("right", 1.001, 5), ("wrong", 1.2, 1), ("nan", np.nan, 1), ("slow", 1.0, 7)):
        search.measure(name, {"value": value, "seconds": seconds})
    assert (search.best, search.best_s) == ("right", 5)


def test_results_are_kept_and_count_over_shipped_ones(tmp_path):
    tuned = TuningResults(tmp_path, "CUDA-sm_90")
    key, before = next(iter(tuned._shipped)), tuned.digest
    tuned.save(key, (("LOCAL", 0, 3),))
    again = TuningResults(tmp_path, "CUDA-sm_90")
    assert (again.get(key), again.searched_here(key)) == ((("LOCAL", 0, 3),), True)
    assert again.digest != before


def test_the_suggested_search_is_of_the_same_files_and_behaviour(layout, caplog):
    policy, vision = sorted(layout("split-2025-09").iterdir())
    warn_if_untuned(1, 3, read_contract(vision, behaviour="frame_skip=2"), "CUDA", "CUDA-sm_87")
    assert shlex.split(caplog.text.split("`")[1])[5:] == [
        str(vision),
        str(policy),
        "--behaviour",
        "0.11.1,frame_skip=2",
    ]


def test_a_general_build_suggests_searching_its_own_kernels(standin, caplog):
    warn_if_untuned(1, 3, read_contract(standin()), "CUDA", "CUDA-sm_87", general=True)
    assert "`MODELD_KERNELS=general modeld compile --tune" in caplog.text


@pytest.mark.parametrize(
    "content", ["", "[]", json.dumps({"format": 1, "kernels": {"k": [[1]]}}), '{"format": 9, "kernels": {}}']
)
def test_damaged_results_are_reported_and_passed_over(tmp_path, caplog, content):
    (path := TuningResults(tmp_path, "X").path).parent.mkdir()
    path.write_text(content)
    assert "k" not in TuningResults(tmp_path, "X")
    assert str(path) in caplog.text
