"""The environment that keeps a private Ray on this machine, and small."""

import os
import secrets
import site
from pathlib import Path

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    # A larger message goes through the object store, which doubles what a task costs the relay.
    "RAY_max_direct_call_object_size": str(4 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}
"""For any Ray, before it is imported."""

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on loopback.
    "RAY_AUTH_MODE": "token",
}
"""For a Ray that only this machine may reach."""

_PRIVATE = LOOPBACK | {
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


def make_private(home: Path, scratch: Path) -> dict[str, str]:
    """Changes this process's environment. Returns what another process needs to join the Ray it starts."""
    for name in [name for name in os.environ if name.startswith("RAY_") and name not in QUIET]:
        del os.environ[name]  # They describe some other cluster.
    # With no such file in its home, Ray asks the clouds' metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    shared = _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.environ.update(
        shared, HOME=str(home), PYTHONUSERBASE=site.getuserbase(), TMPDIR=str(scratch), RAY_TMPDIR=str(home)
    )
    return shared
