import gc
import weakref

from modeld.engines.processes import collect_if_due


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
