"""A real Ray cluster of two nodes on loopback, each with one CPU. It lives in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from modeld.replay.pool import private_variables
from tests.support.data import ROOT


class Cluster(NamedTuple):
    address: str
    raylets: list[int]
    variables: dict[str, str]
    """For a command that joins it."""


@contextlib.contextmanager
def two_nodes(gpus=0, **more_variables):
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        variables = private_variables(Path(folder)) | {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "disabled"}
        variables |= more_variables
        command, pipe = [sys.executable, "-m", __name__, str(gpus)], subprocess.PIPE
        with subprocess.Popen(
            command, cwd=ROOT, env=os.environ | variables, stdin=pipe, stdout=pipe, text=True
        ) as nodes:
            address, *raylets = next(line for line in nodes.stdout if line.startswith("up ")).split()[1:]
            yield Cluster(address, list(map(int, raylets)), variables)


def _serve(gpus):
    from ray.cluster_utils import Cluster

    os.setsid()
    cluster = Cluster(enable_token_auth=False)
    size = {"num_cpus": 1, "num_gpus": int(gpus), "object_store_memory": 80 << 20, "dashboard_agent_listen_port": 0}
    nodes = [cluster.add_node(include_dashboard=False, **size) for _ in range(2)]
    print("up", cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
    sys.stdin.read()  # until the test is over, however it ends
    os.killpg(os.getpid(), signal.SIGKILL)  # Ray's own shutdown leaves its agents for a minute


if __name__ == "__main__":
    _serve(*sys.argv[1:])
