"""The functions that Ray calls. Only msgpack crosses, and the first thing read is the driver's version."""

import functools
import gc
import importlib
import os

import msgpack

from workers.host.late_sympy import put_off_sympy
from workers.messages.results import Result
from workers.version import versions


def envelope(request: bytes, threads: int) -> bytes:
    packed: bytes = msgpack.packb({"versions": versions(), "request": request, "threads": threads})
    return packed


@functools.cache
def warm_up() -> None:
    """Pays for the imports once, before the first shard and before any fork."""
    # A fork leaves threads behind, and nothing here multiplies matrices with numpy.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()
    put_off_sympy()
    importlib.import_module("workers.tasks.shard_task")
    gc.freeze()
    gc.enable()


def serve(packed: bytes) -> bytes:
    message = msgpack.unpackb(packed)
    for name, own in versions().items():
        if (wanted := message["versions"].get(name)) != own:
            return Result(error=f"it has {name} {own}, and the driver has {wanted}").pack()
    from workers.messages.requests import Request
    from workers.tasks.shard_task import ShardTask

    try:
        return ShardTask(Request.unpack(message["request"]), message["threads"]).run().pack()
    except OSError as error:
        return Result(error=str(error)).pack()
