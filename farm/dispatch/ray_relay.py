"""Talks to Ray. It runs as a child of the driver, and relays msgpack over its pipes.

As a process of its own, it starts Ray while the driver plans, leaves the environment, signal handlers and
any Ray of the calling program as they were, and cleans up even after the driver is killed with -9.

    from the driver    {start: true}    {run: id, node, payload}    {cancel: id}    {backlog: cores}
                       {tell: node, parts: [[line, bytes]]}    {lent: 1 or -1, node}
    to the driver      {nodes: [{id, host, cores, taken}], waiting: [id], join: {address, environment}}
                       {done: id, payload}    {lost: id, reason, for_memory}    {unfit: id, reason}
                       {heard: [[line, bytes]]}    {cut: node, reason}    {stalled: reason}    {fatal: reason}

A cluster is joined at once. A private Ray is only made ready, until `start` comes.
"""

import concurrent.futures
import contextlib
import functools
import gc
import itertools
import logging
import os
import queue
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import msgpack
import psutil

from farm.dispatch.census import Survey
from farm.dispatch.holds import Holds
from farm.dispatch.lean_ray import make_lean
from farm.dispatch.ray_internals import require_known_release
from farm.dispatch.ray_settings import QUIET, make_private
from farm.dispatch.switchboard import Switchboard
from farm.dispatch.tenancy import Tenancy
from farm_runtime.engines.cores import usable_cores
from farm_runtime.errors import FarmError
from workers.host.lifetime import adopt_orphans, has_exited
from workers.host.memory import LEAST_FOR_A_TASK, memory_for_tasks

_POLL_SECONDS = 0.5
_KNOCK_SECONDS = 5.0
_OBJECT_STORE_BYTES = 256 << 20
_ROOM_FOR_LOGS_BYTES = 4 << 20
_WARM_WORKERS = 4
_VITAL_SERVICES = ("raylet", "gcs_server")


def _work(payload: bytes | None, mark: str | None) -> bytes | None:
    """Runs on a worker. It travels by value, so a worker without the project still answers.

    That is why it cannot leave the `mark`, which only a shared Ray needs, to ray_internals.py.
    """
    if mark:
        from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

        _internal_kv_put(mark, b"")
    try:
        from workers.entry import serve_under_watch

        return serve_under_watch(payload)
    finally:
        if mark:
            _internal_kv_del(mark)


class Relay:
    def __init__(self, address: str, slots: int) -> None:
        self._address, self._slots = address, slots
        # gRPC aborts if a socket gets descriptor 0, and Ray prints to 1, so the pipes move.
        self._in, self._out = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._folders: list[Path] = []
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._running: dict[int, Any] = {}
        self._task_on: dict[tuple[str, int], Any] = {}
        """By node. Ray takes a while to check a task's options."""
        self._reported: tuple[list[dict[str, Any]], list[int]] | None = None
        self._tenancy = Tenancy(is_client=address.startswith("ray://")) if address else None
        self._environment: dict[str, str] = {}
        self._services: dict[str, int] = {}
        """The pids of the processes that a private Ray cannot do without."""
        self._backlog = 0
        self._holds = Holds(self._tenancy)
        self._switchboard = Switchboard(lambda call: self._inbox.put({"call": call}), self._send, self._cut)

    def serve(self) -> NoReturn:
        adopt_orphans()
        try:
            gc.disable()
            os.environ.update(QUIET)
            scratch = self._new_folder(None)
            home = self._enter_home(scratch)
            if self._address:
                self._join()
            else:
                self._start(home, scratch)
            gc.freeze()
            gc.enable()
            signal.signal(signal.SIGTERM, lambda *_: self._end())
            self._relay()
        except Exception as error:
            self._send(fatal=_summary(error))
        finally:
            self._end()

    def _new_folder(self, parent: str | None) -> Path:
        self._folders.append(Path(tempfile.mkdtemp(prefix="farm-", dir=parent)).absolute())
        return self._folders[-1]

    def _enter_home(self, scratch: Path) -> Path:
        """An empty folder, since Ray puts the current one on its workers' import path.

        Ray's sockets go in it, so its path must be short and plain, which that of $TMPDIR need not be.
        """
        try:
            home = self._new_folder("/tmp")
        except OSError:
            os.chdir(tempfile.mkdtemp(dir=scratch))
            return Path("/proc/self").resolve() / "cwd"
        os.chdir(home)
        return home

    def _join(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        if self._address != "auto":
            _knock(self._address)
        require_known_release()
        try:
            _connect(self._address)
        except RuntimeError as error:
            if not str(error).startswith("Version mismatch"):
                raise
            both = " ".join(str(error).split())
            raise FarmError(
                f"{both}. Run the build with the cluster's releases of both, or restart it with these"
            ) from None

    def _start(self, home: Path, scratch: Path) -> None:
        if shutil.disk_usage(home).free < _ROOM_FOR_LOGS_BYTES:  # Ray's processes would crash, unexplained.
            raise FarmError(f"No space left in {home.resolve().parent}, where Ray keeps its logs")
        self._environment = make_private(home, scratch)
        tempfile.tempdir = str(scratch)
        threading.Thread(target=self._listen, daemon=True).start()
        import ray

        if nursery := make_lean(home, closing=(self._in.fileno(), self._out.fileno())):
            self._services["nursery"] = nursery.pid
        self._inbox.get()
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=self._slots or max(min(usable_cores(), memory_for_tasks() // LEAST_FOR_A_TASK), 1),
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(home / "ray"),  # Ray opens this folder to all users. Its parent stays shut.
        )
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.name() in _VITAL_SERVICES:
                    self._services[child.name()] = child.pid

    def _relay(self) -> NoReturn:
        import ray

        self._task = ray.remote(max_retries=0)(_work)
        next_poll = 0.0
        while True:
            if time.monotonic() >= next_poll:
                self._report_nodes()
                if self._tenancy:
                    self._tenancy.request(self._backlog)
                    self._holds.catch_up()
                next_poll = time.monotonic() + _POLL_SECONDS
            self._switchboard.listen()
            with contextlib.suppress(queue.Empty):
                due = min(next_poll, self._switchboard.due)
                self._obey(self._inbox.get(timeout=max(due - time.monotonic(), 0)))

    def _report_nodes(self) -> None:
        import ray

        for name, pid in self._services.items():
            if has_exited(pid):
                raise FarmError(f"its {name} process ended; is the machine out of memory, or /tmp full?")
        if self._reported and not self._tenancy:  # A private Ray's one node stays as it is.
            return
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        cores = {id_: int(node["Resources"].get("CPU", 0)) for id_, node in alive.items()}
        survey = self._tenancy.survey(cores) if self._tenancy else Survey(dict.fromkeys(cores, 0), [])
        nodes = [
            {"id": id_, "host": node["NodeManagerHostname"], "cores": cores[id_], "taken": survey.taken[id_]}
            for id_, node in alive.items()
        ]
        if self._reported is None and self._tenancy:
            free = (id_ for id_ in cores for _ in range(cores[id_] - survey.taken[id_]))
            for node in itertools.islice(free, _WARM_WORKERS):
                self._tenancy.warming(node, self._submit(node, None, None).future())
        if (nodes, survey.waiting) != self._reported:
            self._reported = nodes, survey.waiting
            address = self._address or ray.get_runtime_context().gcs_address
            join = {"address": address, "environment": self._environment}
            self._send(nodes=nodes, waiting=survey.waiting, join=join)
        if survey.stalled:
            self._send(stalled=survey.stalled)

    def _submit(self, node: str, payload: bytes | None, mark: str | None, cpus: int = 1) -> Any:
        if (node, cpus) not in self._task_on:
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

            placement = NodeAffinitySchedulingStrategy(node, soft=False)
            self._task_on[node, cpus] = self._task.options(num_cpus=cpus, scheduling_strategy=placement)
        return self._task_on[node, cpus].remote(payload, mark)

    def _obey(self, message: dict[str, Any]) -> None:
        if "run" in message:
            ticket, node = message["run"], message["node"]
            self._holds.make_room(node)
            cpus = 0 if message.get("is_free") else 1
            mark = self._tenancy.sent(ticket, node) if self._tenancy and cpus else None
            self._running[ticket] = result = self._submit(node, message["payload"], mark, cpus)
            result.future().add_done_callback(functools.partial(self._answer, ticket))
        elif "lost" in message:
            self._report_nodes()  # First, or the task might be sent straight back to a dead node.
            self._send(**message)
        elif "tell" in message:
            self._switchboard.tell(message["tell"], message["parts"])
        elif "lent" in message:
            self._holds.lent[message["node"]] += message["lent"]
        elif "call" in message:
            message["call"]()
        elif "cancel" in message:
            self._cancel(message["cancel"])
        elif "backlog" in message:
            self._backlog = message["backlog"]

    def _cut(self, node: str, error: BaseException) -> None:
        from ray.exceptions import ActorUnavailableError

        self._report_nodes()
        is_silent = isinstance(error, ActorUnavailableError)
        self._send(cut=node, reason="it stopped answering" if is_silent else _summary(error))

    def _cancel(self, task: int) -> None:
        import ray

        if (running := self._running.pop(task, None)) is not None:
            if self._tenancy:
                self._tenancy.ended(task, has_run=False)
            ray.cancel(running, force=True)

    def _answer(self, task: int, future: concurrent.futures.Future[bytes]) -> None:
        if self._running.pop(task, None) is None:  # It was cancelled.
            return
        error = future.exception()
        if self._tenancy:
            self._tenancy.ended(task, has_run=error is None)
        if error is None:
            self._send(done=task, payload=future.result())
            return
        from ray.exceptions import OutOfMemoryError

        if isinstance(getattr(error, "cause", None), ImportError):
            self._send(
                unfit=task, reason=f"this release of compile-farm is not installed there ({_summary(error)})"
            )
        else:
            self._inbox.put(
                {"lost": task, "reason": _summary(error), "for_memory": isinstance(error, OutOfMemoryError)}
            )

    def _send(self, **message: Any) -> None:
        with self._sending, contextlib.suppress(BrokenPipeError):
            self._out.write(msgpack.packb(message))
            self._out.flush()

    def _listen(self) -> None:
        for message in msgpack.Unpacker(self._in, max_buffer_size=0):
            self._inbox.put(message)
        self._end()

    def _end(self) -> NoReturn:
        try:
            if self._tenancy and self._reported is not None:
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
            for folder in self._folders:
                shutil.rmtree(folder, ignore_errors=True)
        finally:
            os._exit(0)

    def _leave_cluster(self) -> None:
        assert self._tenancy is not None
        for task in list(self._running):
            self._cancel(task)
        self._tenancy.leave()


def _connect(address: str) -> None:
    import ray

    def init() -> None:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)

    try:
        init()
    except ConnectionAbortedError:
        # Ray Client forks a server for each client, and now and then gRPC aborts in the fork.
        init()


def _knock(address: str) -> None:
    """Ray itself would try a dead address for minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    try:
        host, port = place.hostname, place.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise FarmError('give its head as HOST:PORT, or "auto"')
    try:
        socket.create_connection((host, port), _KNOCK_SECONDS).close()
    except OSError as error:
        raise FarmError(f"{error.strerror or error}; is `ray start --head` running there?") from None


def _summary(error: BaseException) -> str:
    if isinstance(error, FarmError):
        return str(error)
    cause = getattr(error, "cause", None) or error
    first, *rest = str(cause).strip().splitlines() or [""]
    if rest and first.endswith(":"):  # It introduces another process's traceback.
        first = f"{first} {rest[-1].strip()}"
    return f"{type(cause).__name__}: {first[:400]}"


if __name__ == "__main__":
    Relay(sys.argv[1], int(sys.argv[2])).serve()
