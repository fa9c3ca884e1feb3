"""Rays on loopback that outlive one build, for measurements and tests."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import msgpack
import psutil

from farm.dispatch.connection import START, relay_command
from farm.dispatch.ray_settings import LOOPBACK, QUIET

_CLUSTER = """
import json, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for line in sys.stdin:
    cores, variables = json.loads(line)
    node = cluster.add_node(
        num_cpus=cores, include_dashboard=False, include_log_monitor=False, temp_dir=sys.argv[1], env_vars=variables
    )
    print("added", cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
"""


@contextlib.contextmanager
def standing_ray(slots: int = 2, *, through: Sequence[str] = ()) -> Iterator[str]:
    """A private Ray. Yields its address. Meanwhile this process's environment holds what is needed to join it.

    `through` is a command that runs its arguments, such as `taskset -c 0`.
    """
    with subprocess.Popen(
        [*through, *relay_command(None, slots)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as relay:
        assert relay.stdin is not None
        relay.stdin.write(START)
        message = next(msgpack.Unpacker(relay.stdout))
        if "fatal" in message:
            raise RuntimeError(message["fatal"])
        with mock.patch.dict(os.environ, message["join"]["environment"]):
            yield message["join"]["address"]


@contextlib.contextmanager
def many_nodes() -> Iterator[Callable[..., tuple[str, psutil.Process]]]:
    """Ray's own test cluster. Yields a function that adds a node.

    It takes the node's CPUs and environment variables, and returns the cluster's address and the node's raylet.
    """
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        mock.patch.dict(os.environ, LOOPBACK, RAY_AUTH_TOKEN=secrets.token_hex()),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        owner = subprocess.Popen(
            [sys.executable, "-c", _CLUSTER, f"{home}/ray"],
            env={**os.environ, **QUIET, "HOME": home, "RAY_TMPDIR": home, "TMPDIR": home},
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

        def add_node(cores: int = 1, **variables: str) -> tuple[str, psutil.Process]:
            assert owner.stdout is not None
            print(json.dumps([cores, variables]), file=owner.stdin, flush=True)
            _, address, pid = next(line for line in owner.stdout if line.startswith("added ")).split()
            return address, psutil.Process(int(pid))

        try:
            yield add_node
        finally:
            kill_family(psutil.Process(owner.pid))
            owner.wait()


def kill_family(parent: psutil.Process) -> list[psutil.Process]:
    """Returns the processes, which may take a moment to go."""
    processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return processes
