"""One side of `farm bench`. It runs as a script, so that its time and memory hold only what that side imports.

It reads one line of JSON, a `Setting`, and gives its first answer. Each later line asks for that many seconds of calls.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

_LEAST_CALLS = 2


class Setting(TypedDict):
    is_bundle: bool
    path: str
    data_folder: str | None
    target: str
    threads: int | None
    names: list[str]
    arrays: str
    """An `.npz` file, with one array for each name."""


def _bundle(setting: Setting) -> Callable[[], Any]:
    from farm_runtime import load

    return lambda: load(setting["path"], target=setting["target"], threads=setting["threads"])


def _onnxruntime(setting: Setting) -> Callable[[], Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setting["threads"] or 0
    if folder := setting["data_folder"]:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return lambda: onnxruntime.InferenceSession(setting["path"], options, providers=["CPUExecutionProvider"])


def _memory() -> dict[str, int]:
    """Not getrusage, whose peak starts at that of the parent."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    names = {"peak_memory_bytes": "VmHWM", "memory_bytes": "VmRSS", "private_memory_bytes": "RssAnon"}
    return {name: int(fields[field].split()[0]) * 1024 for name, field in names.items()}


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    call()  # The other side has had the CPU's caches.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _LEAST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _serve(reply: Callable[[dict[str, Any]], None]) -> None:
    setting: Setting = json.loads(sys.stdin.readline())
    with np.load(setting["arrays"]) as stored:
        arrays = [stored[str(place)] for place in range(len(setting["names"]))]
    feeds = dict(zip(setting["names"], arrays, strict=True))
    start = time.perf_counter()
    open_session = (_bundle if setting["is_bundle"] else _onnxruntime)(setting)
    imported = time.perf_counter()
    session = open_session()
    session.run(None, feeds)
    reply({"import_seconds": imported - start, "first_answer_seconds": time.perf_counter() - start})
    for line in sys.stdin:
        reply({"times": _turn(lambda: session.run(None, feeds), float(line)), "memory": _memory()})


def main() -> None:
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # A library may print.

        def reply(message: dict[str, Any]) -> None:
            print(json.dumps(message), file=replies, flush=True)

        try:
            _serve(reply)
        except Exception as error:
            reply({"error": str(error) or type(error).__name__})


if __name__ == "__main__":
    main()
