"""Every public name of the release is still there. New ones are welcome."""

import pytest

from tests.release.product import STORED, Product
from tests.release.surface import SURFACES

CORRECTED = (
    "setting bundle_catalog default ",  # sunnypilot's newest catalog
    "setting lfs_servers default ",  # sunnypilot's stores were added
    "setting mirrors default ",
)
"""The starts of the lines that have changed on purpose."""


@pytest.mark.parametrize("part", [pytest.param(part, marks=[pytest.mark.long] * ("slow" in part)) for part in SURFACES])
def test_nothing_public_is_gone(part, tmp_path):
    released = (STORED / "surface" / f"{part}.txt").read_text().splitlines()
    found = set(SURFACES[part](Product(tmp_path)))
    gone = [line for line in released if line not in found and not line.startswith(CORRECTED)]
    assert released
    assert not gone, "\n".join(gone)
