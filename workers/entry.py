"""The functions that Ray calls. Only msgpack crosses, and the first thing read is the driver's version."""

import functools
import gc
import importlib
import os
import socket
from typing import Literal

import msgpack

from workers.messages.results import Result, SetupError
from workers.version import versions

TaskKind = Literal["shard", "plan", "link", "probe"]


def envelope(request: bytes, threads: int, share: float, step_seconds: float, kind: TaskKind) -> bytes:
    """`share` is the part of its node's memory that the task has."""
    packed: bytes = msgpack.packb(
        {
            "versions": versions(),
            "kind": kind,
            "request": request,
            "threads": threads,
            "share": share,
            "step_seconds": step_seconds,
        }
    )
    return packed


@functools.cache
def warm_up() -> None:
    """Pays for the imports once, before the first shard and before any fork."""
    # A fork leaves threads behind, and nothing here multiplies matrices with numpy.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()
    versions()  # Of the code that is about to be imported, whatever is installed over it later.
    # NumPy imports its parts on first use, which would be anew in each child that checks a shard.
    for module in ("workers.tasks.shard_task", "numpy.ma", "numpy.random"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def serve_under_watch(packed: bytes | None) -> bytes | None:
    """What a Ray worker runs. With no message, it only gets ready."""
    from workers.host.watchdog import watchdog

    warm_up()
    with watchdog().allowing(msgpack.unpackb(packed).get("step_seconds", 0) if packed else 0):
        return packed and serve(packed)


def serve(packed: bytes) -> bytes:
    message = msgpack.unpackb(packed)
    for name, own in versions().items():
        if (wanted := message["versions"].get(name)) != own:
            return Result(error=f"it has {name} {own}, and the driver has {wanted}").pack()
    try:
        return _run(message["kind"], message["request"], message["threads"], message["share"]).pack()
    except SetupError as error:
        return Result(bad_setup=f"{error} (on {socket.gethostname()})").pack()
    except OSError as error:
        return Result(error=str(error)).pack()


def _run(kind: TaskKind, request: bytes, threads: int, share: float) -> Result:
    """A small build sends only shards, so its workers never import the rest."""
    from workers.host.memory import default_cap

    cap = default_cap(share)
    if kind == "plan":
        from workers.tasks.plan_task import run_plan

        return run_plan(request, cap)
    if kind == "probe":
        from workers.tasks.probe_task import run_probe

        return run_probe(request)
    if kind == "link":
        from workers.tasks.link_task import run_link

        return run_link(request, cap)
    from workers.messages.requests import Request
    from workers.tasks.shard_task import ShardTask

    return ShardTask(Request.unpack(request), threads, cap).run()
