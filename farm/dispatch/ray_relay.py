"""The one module that imports Ray. It runs as a child of the driver, and relays msgpack over its pipes.

As a process of its own, it starts Ray while the driver plans, leaves the environment, signal handlers and
any Ray of the calling program as they were, and cleans up even after the driver is killed with -9.

    from the driver    {run: id, node, payload}    {cancel: id}    {backlog: cores}
    to the driver      {nodes: [{id, host, cores}], join: {address, environment}}    {done: id, payload}
                       {lost: id, reason}    {unfit: id, reason}    {fatal: reason}
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import logging
import os
import queue
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import msgpack
import psutil

_PR_SET_CHILD_SUBREAPER = 36
_NODE_POLL_SECONDS = 1.0
_OBJECT_STORE_BYTES = 256 << 20
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on loopback.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


def _work(payload: bytes | None) -> bytes | None:
    """Runs on a worker. It travels by value, so a worker without the project still answers."""
    from workers import entry

    entry.warm_up()
    return None if payload is None else entry.serve(payload)


class Relay:
    def __init__(self, address: str, slots: int) -> None:
        self._address, self._slots = address, slots
        # Socket paths must be short, which $TMPDIR need not be.
        self._folder = Path(tempfile.mkdtemp(prefix="farm-", dir="/tmp"))
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._running: dict[int, Any] = {}
        self._nodes: list[dict[str, Any]] | None = None
        self._is_connected = False

    def serve(self) -> NoReturn:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._connect()
            signal.signal(signal.SIGTERM, lambda *_: self._end())
            self._relay()
        except Exception as error:
            self._send(fatal=_summary(error))
        finally:
            self._end()

    def _connect(self) -> None:
        os.chdir(self._folder)  # Ray puts this folder on its workers' import path.
        os.environ.update(_QUIET)
        settings: dict[str, Any] = {"address": self._address}
        if not self._address:
            self._make_private()
            settings = {
                "address": "local",
                "include_dashboard": False,
                "num_cpus": self._slots or None,
                "num_gpus": 0,
                "object_store_memory": _OBJECT_STORE_BYTES,
                "_temp_dir": str(self._folder),
            }
        import ray

        ray.init(**settings, log_to_driver=False, logging_level=logging.ERROR)
        self._is_connected = True

    def _make_private(self) -> None:
        for name in [
            name for name in os.environ if name.startswith(("RAY_AUTH_", "RAY_JOB_", "RAY_ADDRESS"))
        ]:
            del os.environ[name]
        # With no such file in its home, Ray asks the clouds' metadata addresses where it is.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        scratch = tempfile.gettempdir()
        home = {"HOME": str(self._folder), "PYTHONUSERBASE": site.getuserbase(), "TMPDIR": scratch}
        os.environ.update(_PRIVATE | home | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})

    def _relay(self) -> NoReturn:
        import ray

        self._task = ray.remote(num_cpus=1, max_retries=0)(_work)
        polled = 0.0
        while True:
            if time.monotonic() - polled > _NODE_POLL_SECONDS:
                self._report_nodes()
                polled = time.monotonic()
            with contextlib.suppress(queue.Empty):
                self._obey(self._inbox.get(timeout=_NODE_POLL_SECONDS))

    def _report_nodes(self) -> None:
        import ray

        nodes = [
            {
                "id": node["NodeID"],
                "host": node["NodeManagerHostname"],
                "cores": int(node["Resources"].get("CPU", 0)),
            }
            for node in ray.nodes()
            if node["Alive"]
        ]
        if nodes != self._nodes:
            if self._nodes is None and not self._address and self._inbox.empty():
                for _ in range(min(nodes[0]["cores"], 4)):
                    self._task.remote(None)
            self._nodes = nodes
            shared = {name: os.environ[name] for name in (*_PRIVATE, "RAY_AUTH_TOKEN") if name in os.environ}
            self._send(
                nodes=nodes, join={"address": ray.get_runtime_context().gcs_address, "environment": shared}
            )

    def _obey(self, message: dict[str, Any]) -> None:
        import ray
        from ray.autoscaler.sdk import request_resources
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if "run" in message:
            placed = self._task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(message["node"], False)
            )
            self._running[message["run"]] = result = placed.remote(message["payload"])
            result.future().add_done_callback(functools.partial(self._answer, message["run"]))
        elif "cancel" in message and (running := self._running.get(message["cancel"])) is not None:
            ray.cancel(running, force=True)
        elif "backlog" in message and self._address:
            request_resources(num_cpus=message["backlog"])

    def _answer(self, task: int, future: concurrent.futures.Future[bytes]) -> None:
        self._running.pop(task, None)
        error = future.exception()
        if error is None:
            self._send(done=task, payload=future.result())
        elif isinstance(getattr(error, "cause", None), ImportError):
            self._send(unfit=task, reason=f"compile-farm is not installed there ({_summary(error)})")
        else:
            self._send(lost=task, reason=_summary(error))

    def _send(self, **message: Any) -> None:
        with self._sending, contextlib.suppress(BrokenPipeError):
            self._out.write(msgpack.packb(message))
            self._out.flush()

    def _listen(self) -> None:
        with open(0, "rb", buffering=0) as pipe:
            for message in msgpack.Unpacker(pipe, max_buffer_size=0):
                self._inbox.put(message)
        self._end()

    def _end(self) -> NoReturn:
        try:
            if self._address and self._is_connected:
                goodbye = threading.Thread(target=self._leave_cluster, daemon=True)
                goodbye.start()
                goodbye.join(timeout=5)
            # A private Ray holds nothing worth a gentle shutdown. Orphans become this process's children.
            while descendants := psutil.Process().children(recursive=True):
                for process in descendants:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                with contextlib.suppress(ChildProcessError):
                    os.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
        finally:
            os._exit(0)

    def _leave_cluster(self) -> None:
        self._obey({"backlog": 0})
        for task in list(self._running):
            self._obey({"cancel": task})


def _summary(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error
    lines = str(cause).strip().splitlines()
    return f"{type(cause).__name__}: {lines[0][:300] if lines else ''}"


if __name__ == "__main__":
    Relay(sys.argv[1], int(sys.argv[2])).serve()
