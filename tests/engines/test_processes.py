import gc
import os
import weakref

from modeld.util.memory import collect_if_due, process_pool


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
