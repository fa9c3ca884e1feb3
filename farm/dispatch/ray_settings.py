"""The environment and the arguments that keep a private Ray on this machine, and small."""

import os
import secrets
import site
import subprocess
from collections.abc import Sequence
from pathlib import Path

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
"""For any Ray, before it is imported."""

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on loopback.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}

AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
"""The raylet waits until each of these is written down, if only as unused."""
_IDLE_AGENT = '/bin/sh -c "while kill -0 $PPID; do sleep 2; done"'
"""The raylet insists on two agents, and ends when one does."""


def make_private(home: Path, scratch: Path) -> dict[str, str]:
    """Changes this process's environment. Returns what another process needs to join the Ray it starts."""
    for name in [name for name in os.environ if name.startswith("RAY_") and name not in QUIET]:
        del os.environ[name]  # They describe some other cluster.
    # With no such file in its home, Ray asks the clouds' metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    shared = _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.environ.update(shared, HOME=str(home), PYTHONUSERBASE=site.getuserbase(), TMPDIR=str(scratch))
    return shared


def lean_raylet(command: Sequence[str], launcher: Sequence[str]) -> list[str]:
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
