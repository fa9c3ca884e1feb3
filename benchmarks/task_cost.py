"""The CPU time that the driver and its relay spend to send one task to a real Ray and take its answer.

    python -m benchmarks.task_cost

The workers answer at once. Planning, the cache and the bundle are left out: benchmarks.driver_cost has all of a job.
"""

import asyncio
import itertools
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.standing_ray import many_nodes
from farm.dispatch.dispatcher import Dispatcher, Work

_ECHO = """
import msgpack

def serve_under_watch(packed):
    size = packed and int(msgpack.unpackb(packed)["request"][:10])
    return packed and msgpack.packb({"answer": bytes(size)})
"""
_TASKS = 2000
_SMALL, _LARGE = 2_000, 200_000
_CASES = ((_SMALL, _SMALL, 4), (_SMALL, _SMALL, _TASKS), (_LARGE, _SMALL, 4), (_SMALL, _LARGE, 4))
"""The bytes of a request and of an answer, and how many tasks are queued or running at once."""


async def measure(address: str) -> None:
    others, names = psutil.Process().children(), map(str, itertools.count())
    dispatcher = Dispatcher(address, None, lambda _: None)
    dispatcher.open_job("job")

    async def run(count: int, asked: int, answered: int) -> None:
        request = (b"%10d" % answered).ljust(asked)
        for _ in range(count):
            await dispatcher.run("job", Work(next(names), "echo", request, cost=1, seconds=600))

    try:
        await asyncio.gather(*(run(10, _SMALL, _SMALL) for _ in range(4)))
        (relay,) = (child for child in psutil.Process().children() if child not in others)
        print("| Request | Answer | Tasks at once | Driver | Relay |\n|---|---|---|---|---|")
        for asked, answered, at_once in _CASES:
            before = time.process_time(), sum(relay.cpu_times()[:2])
            await asyncio.gather(*(run(_TASKS // at_once, asked, answered) for _ in range(at_once)))
            after = time.process_time(), sum(relay.cpu_times()[:2])
            costs = " | ".join(
                f"{1000 * (b - a) / _TASKS:.2f} ms" for a, b in zip(before, after, strict=True)
            )
            print(f"| {asked // 1000} KB | {answered // 1000} KB | {at_once:,} | {costs} |", flush=True)
    finally:
        await dispatcher.close()


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as folder, many_nodes() as add_node:
        Path(folder, "workers").mkdir()
        Path(folder, "workers/__init__.py").touch()
        Path(folder, "workers/entry.py").write_text(_ECHO)
        address, _ = add_node(2, PYTHONPATH=folder, RAY_worker_niceness="0")
        asyncio.run(measure(address))


if __name__ == "__main__":
    main()
