"""A start and a failover wait for these imports."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "slow"), [("worker", {"av", "capnp", "httpx", "pydantic", "zmq"}), ("loop", {"av", "httpx"})]
)
def test_a_process_imports_no_slow_library_that_it_does_not_need(module, slow):
    code = f"import sys, modeld.live.{module}; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "numpy" in imported
    assert not imported & slow
