"""The CPU time that the driver and its relay spend to send one task to a real Ray and take its answer.

    python -m benchmarks.task_cost

The workers answer at once. Planning, the cache and the bundle are left out: benchmarks.driver_cost has all of a job.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.standing_ray import many_nodes
from farm.dispatch.dispatcher import Dispatcher
from farm.dispatch.work import Work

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


async def measure(address: str) -> float:
    """Returns the mean of the cases, in milliseconds for both."""
    totals = []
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
            totals.append(1000 * (sum(after) - sum(before)) / _TASKS)
            costs = " | ".join(
                f"{1000 * (b - a) / _TASKS:.2f} ms" for a, b in zip(before, after, strict=True)
            )
            print(f"| {asked // 1000} KB | {answered // 1000} KB | {at_once:,} | {costs} |", flush=True)
    finally:
        await dispatcher.close()
    return statistics.mean(totals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a folder to write task-ms in, for benchmarks.scheduling")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as folder, many_nodes() as add_node:
        Path(folder, "workers").mkdir()
        Path(folder, "workers/__init__.py").touch()
        Path(folder, "workers/entry.py").write_text(_ECHO)
        address, _ = add_node(2, PYTHONPATH=folder, RAY_worker_niceness="0")
        milliseconds = asyncio.run(measure(address))
    print(f"\nA task costs the two {milliseconds:.2f} ms, on average over these cases.")
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / "task-ms").write_text(f"{milliseconds:.2f}")


if __name__ == "__main__":
    main()
