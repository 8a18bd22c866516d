import gc
import multiprocessing
import os
import signal
import weakref

import pytest

from modeld.util.memory import collect_if_due, core_count, process_pool
from modeld.util.process import ChildDied


class Cycle:
    def __init__(self):
        self.itself = self


def test_garbage_is_collected_once_there_is_enough():
    gc.collect()
    gc.disable()
    try:
        first = weakref.ref(Cycle())
        collect_if_due()
        assert first()
        for _ in range(2 * gc.get_threshold()[0]):
            Cycle()
        collect_if_due()
        assert not first()
    finally:
        gc.enable()


def test_a_pools_processes_leave_our_garbage_alone(tmp_path):
    class Telltale(Cycle):
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        Telltale()
        with process_pool("modeld.test") as pool:
            pool.submit(gc.collect).result()
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_a_pool_forks_on_entry():
    before = set(multiprocessing.active_children())
    with process_pool("modeld.test"):
        assert len(set(multiprocessing.active_children()) - before) == core_count()


def test_a_killed_process_of_a_pool_is_a_dead_child():
    with pytest.raises(ChildDied, match="check for free memory"), process_pool("modeld.test") as pool:
        pool.submit(signal.raise_signal, signal.SIGKILL).result()
