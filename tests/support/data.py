"""Golden vectors, and the reference data that is kept beside the checkout."""

import json
import math
import os
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"


@cache
def golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def reference(name):
    path = Path(os.environ.get("REFERENCE_DATA", ROOT.parent / "shared"), name)
    if not path.exists():
        pytest.skip(f"{name} is other people's data, kept outside the repository; set REFERENCE_DATA to its folder")
    return path


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def assert_matches(actual, expected, where=""):
    """With the golden vectors' tolerance for floats, and exactly for all else."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_matches(actual[name], value, f"{where}.{name}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_matches(ours, theirs, f"{where}[{position}]")
    elif expected is None:  # JSON has no NaN
        assert math.isnan(actual), f"{where}: {actual} is not NaN"
    elif isinstance(expected, float):
        assert abs(actual - expected) <= 1e-5 * abs(expected) + 1e-6, f"{where}: {actual} is not {expected}"
    else:
        assert actual == expected, f"{where}: {actual} is not {expected}"
