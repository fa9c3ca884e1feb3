"""Takes the place of `workers/entry.py` on an emulated node: sleeps as long as a task took, and gives its answer.

It imports nothing of the project, so that dozens of workers fit on a small machine.
"""

import functools
import hashlib
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgpack

_RECORDING = "recording.msgpack"


def install(folder: Path, recording: Mapping[str, tuple[str, bytes]]) -> None:
    """Workers that have `folder` first on their import path then replay. `recording` maps what `subject` gives."""
    (folder / "workers").mkdir(parents=True)
    (folder / "workers/__init__.py").touch()
    (folder / "workers" / _RECORDING).write_bytes(msgpack.packb(recording))
    shutil.copy(__file__, folder / "workers/entry.py")


def subject(packed: bytes) -> tuple[str, str]:
    """What a task is about, which is the same for every copy of a job, and the prefix of its code's symbols."""
    message = msgpack.unpackb(packed)
    kind, request = message["kind"], msgpack.unpackb(message["request"], strict_map_key=False)
    if kind == "plan":
        known = sorted(request["contents"]), sorted(request["outcomes"])
        return f"plan {hashlib.sha256(request['graph']).hexdigest()} {request['order']['dims']} {known}", ""
    if kind == "link":
        bodies = sorted(piece["body"].replace(piece["prefix"], "") for piece in request["pieces"].values())
        return f"link {hashlib.sha256(''.join(bodies).encode()).hexdigest()}", ""
    stage = request["recipe"]["name"], request["check"], request["code"] is None
    return f"shard {request['shard']['digest']} {stage}", request["key"][:16]


@functools.cache
def _recording() -> Any:
    return msgpack.unpackb(Path(__file__).with_name(_RECORDING).read_bytes())


def _meet(count: int) -> bytes:
    """Holds this worker until Ray has started that many."""
    folder = Path(__file__).with_name("present")
    folder.mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    _recording()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.5)
    return b""


def serve_under_watch(packed: bytes | None) -> bytes | None:
    if packed is None:
        return None
    if packed.isdigit():
        return _meet(int(packed))
    start = time.time()
    about, prefix = subject(packed)
    recorded_prefix, answer = _recording()[about]
    result = msgpack.unpackb(answer.replace(recorded_prefix.encode(), prefix.encode()) if prefix else answer)
    time.sleep(max(start + result["usage"]["cpu_seconds"] - time.time(), 0))
    result["usage"] |= {"start": start, "end": time.time(), "threads": 1}
    replayed: bytes = msgpack.packb(result)
    return replayed
