import gc

import pytest

from modeld.util.memory import building_many_objects


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_pauses_and_is_left_as_it_was_even_after_an_error(was_on):
    seen = []

    def build():
        with building_many_objects():
            seen.append(gc.isenabled())
            raise ValueError("damaged")

    gc.enable() if was_on else gc.disable()
    try:
        for _ in range(2):  # the second would wait for ever if the first had kept its turn
            with pytest.raises(ValueError, match="damaged"):
                build()
        assert (seen, gc.isenabled()) == ([False, False], was_on)
    finally:
        gc.enable()
