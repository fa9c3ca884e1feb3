"""Patches Ray's private parts, to make a private Ray start sooner and cost less.

Ray has no switch for five Python processes that a build never uses, and that cost more than a shard, nor for how
its workers start. These patches are known to fit one release. On any other, `ray.init` is left as it is.
"""

import runpy
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.dispatch.nursery import Nursery

RELEASE = "2.61."

_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
"""The raylet waits until each of these is written down, if only as unused."""
_IDLE_AGENT = '/bin/sh -c "while kill -0 $PPID; do sleep 2; done"'
"""The raylet insists on two agents, and ends when one does."""


def make_lean(folder: Path, closing: Sequence[int]) -> Nursery | None:
    """Call it before `ray.init`. `closing` are descriptors that no worker should hold open."""
    import ray

    if not ray.__version__.startswith(RELEASE):
        return None
    _serialise_only_bytes()
    nursery = Nursery(folder, closing, _run_worker)
    _leave_out_services(nursery)
    return nursery


def _serialise_only_bytes() -> None:
    """Nothing else crosses. To pickle other libraries' objects, each process would first import those libraries."""
    from ray.util import serialization_addons

    setattr(serialization_addons, "apply", lambda _: None)  # noqa: B010


def _run_worker(arguments: Sequence[str]) -> None:
    """The raylet adds a flag for the set-up script that it expects to stand before the worker's own."""
    sys.argv = [argument for argument in arguments if not argument.startswith("--language=")]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _leave_out_services(nursery: Nursery) -> None:
    from ray import _raylet
    from ray._private import services, utils
    from ray._private.node import Node

    for unused in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(Node, unused, lambda *_, **__: None)
    # To answer this, Ray would import the dashboard's libraries.
    setattr(utils, "get_dashboard_dependency_error", ImportError)  # noqa: B010
    start_process = services.start_ray_process
    worker = str(Path(services.__file__).parent / "workers" / "default_worker.py")

    def start_lean(command: list[str], kind: str, **options: Any) -> Any:
        if kind == "raylet":
            flags = dict(argument.partition("=")[::2] for argument in command)
            for port in _AGENT_PORTS:
                _raylet.persist_port(flags["--session_dir"], flags["--node_id"], port, -1)  # type: ignore[attr-defined]
            command = _lean_raylet(command, [*nursery.command, worker])
        return start_process(command, kind, **options)

    setattr(services, "start_ray_process", start_lean)  # noqa: B010


def _lean_raylet(command: Sequence[str], launcher: Sequence[str]) -> list[str]:
    """The raylet's command with idle agents, and with `launcher` to start its workers."""
    lean = []
    for argument in command:
        flag, _, value = argument.partition("=")
        if flag in ("--dashboard_agent_command", "--runtime_env_agent_command"):
            argument = f"{flag}={_IDLE_AGENT}"
        elif flag == "--python_worker_command":
            flags = value[value.index(" --node-ip-address=") :]
            argument = f"{flag}={subprocess.list2cmdline(launcher)}{flags}"
        lean.append(argument)
    return lean
