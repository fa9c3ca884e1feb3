"""Builds a batch with the real driver on a real Ray of 64 slots, whose workers only replay. The result is emulated.

    python -m benchmarks.emulation [--jobs 600] [--nodes 4] [--cores 16]

A few 30-layer decoders are built for real with `share_weights`, and all that their jobs and shards said and took is
recorded. The batch is made of copies of them, each with keys of its own, so that they share no work.
Exits 1 if the slots are less than 85% busy from the first task's start to the last one's end.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import msgpack
import yaml

import farm
from benchmarks import replay
from benchmarks.decoder import write_decoder
from benchmarks.standing_ray import many_nodes
from farm.building.away.commission import Commission
from farm.dispatch import dispatcher
from farm.dispatch.connection import Connection
from farm.reporting.report import Report

LEAST_BUSY = 0.85
_LAYERS = 30
_WIDTH = 128
_LENGTHS = (32, 64, 128)
_NODE_SETTINGS = {"RAY_worker_niceness": "0", "RAY_worker_register_timeout_seconds": "600"}
_SECONDS_TO_START_WORKERS = 900


def build_copies(models: Sequence[Path], count: int, folder: Path, address: str) -> Report:
    jobs = [
        {"name": f"job{number}", "model": str(model), "dims": {"batch_size": 1, "sequence_length": length}}
        for number, (model, length) in zip(range(count), itertools.cycle(zip(models, _LENGTHS, strict=True)))
    ]
    folder.mkdir()
    (folder / "jobs.yaml").write_text(yaml.safe_dump({"jobs": jobs, "options": {"share_weights": True}}))
    report = farm.build(folder / "jobs.yaml", output=folder / "out", cache=folder / "cache", address=address)
    if failed := [job for job in report.jobs if job.error or job.variants[0].fallback_nodes]:
        raise SystemExit(f"{failed[0].name} was not compiled: {failed[0].error}")
    compiles = sum(record.task == "compile" for record in report.core_usage.records)
    if compiles != sum(len(job.variants[0].shards) for job in report.jobs) or report.links != count:
        raise SystemExit(f"the jobs shared work: {count} had {compiles} compiles and {report.links} links")
    if not all(farm.verify(folder / "out" / job.name).ok for job in report.jobs[-len(models) :]):
        raise SystemExit("a bundle differs from onnxruntime")
    return report


@contextlib.contextmanager
def recorded(output: Path) -> Iterator[tuple[dict[str, bytes], dict[str, Any]]]:
    """Fills with what `replay.install` takes, for a build into `output`."""
    shards: dict[str, bytes] = {}
    jobs: dict[str, Any] = {}
    subjects: dict[int, str] = {}
    scripts: dict[int, list[Any]] = {}
    unpackers: defaultdict[int, Any] = defaultdict(lambda: msgpack.Unpacker(max_buffer_size=0))

    class Tapped(Connection):
        def send(self, **message: Any) -> None:
            if "run" in message:
                subjects[message["run"]] = replay.subject(message["payload"])
            for line, data in message.get("parts", ()):
                said = list(msgpack.Unpacker(io.BytesIO(data), max_buffer_size=0))
                if line in scripts:
                    scripts[line] += [ticket for ticket, *_ in said if ticket is not None]
                else:
                    job = Commission.unpack(said[0]).order.job
                    jobs[job.model] = {
                        "bundle": str(output / job.name),
                        "script": scripts.setdefault(line, []),
                    }
            super().send(**message)

        async def messages(self) -> AsyncIterator[dict[str, Any]]:
            async for message in super().messages():
                if "done" in message:
                    shards[subjects[message["done"]]] = message["payload"]
                for line, data in message.get("heard", ()):
                    unpackers[line].feed(data)
                    scripts[line] += filter(None, [list(unpackers[line])])
                yield message

    with mock.patch.object(dispatcher, "Connection", Tapped):
        yield shards, jobs


@contextlib.contextmanager
def emulated_cluster(nodes: int, cores: int, stand_in: Path) -> Iterator[str]:
    """Yields its address. A build sees its slots once each has a worker: here they all start on the same few CPUs."""

    class Warmed(Connection):
        async def messages(self) -> AsyncIterator[dict[str, Any]]:
            messages = super().messages()
            listing = await anext(messages)
            for number, node in enumerate(listing.get("nodes", ())):  # Each workshop takes a worker too.
                self.send(tell=node["id"], parts=[(-1 - number, b"")])
            slots = [node["id"] for node in listing.get("nodes", ()) for _ in range(node["cores"])]
            for number, node in enumerate(slots):
                self.send(run=-1 - number, node=node, payload=b"%d" % len(slots))
            for _ in slots:
                while {"nodes", "stalled", "heard"} & (message := await anext(messages)).keys():
                    listing = message if "nodes" in message else listing
                if "done" not in message:
                    raise RuntimeError(f"a worker did not start: {message}")
            yield listing
            async for message in messages:
                yield message

    with (
        many_nodes() as add_node,
        mock.patch.multiple(dispatcher, Connection=Warmed, CONNECT_SECONDS=_SECONDS_TO_START_WORKERS),
    ):
        added = [add_node(cores, PYTHONPATH=str(stand_in), **_NODE_SETTINGS) for _ in range(nodes)]
        yield added[0][0]


def describe(report: Report) -> str:
    usage, jobs = report.core_usage, len(report.jobs)
    start, end = min(r.start for r in usage.records), max(r.end for r in usage.records)
    tenths = [0.0] * 10
    for record in usage.records:
        for tenth in range(10):
            opens, closes = (start + (end - start) * part / 10 for part in (tenth, tenth + 1))
            overlap = min(record.start + record.cpu_seconds, closes) - max(record.start, opens)
            tenths[tenth] += max(overlap, 0) / (usage.slots * (closes - opens))
    return (
        f"Emulated: {jobs} jobs and {len(usage.records)} tasks on {usage.slots} slots, in {end - start:.1f} s."
        f" With the workers' start, the build took {report.end - report.start:.1f} s.\n"
        f"A job is {usage.cpu_seconds / jobs:.2f} s of recorded work.\n"
        f"The slots were {usage.utilisation:.1%} busy. By tenths of the time: {' '.join(f'{t:.0%}' for t in tenths)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--cores", type=int, default=16, help="slots on each node")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as name:
        scratch = Path(name)
        models = [
            write_decoder(scratch / f"model{n}.onnx", _LAYERS, width=_WIDTH, vocabulary=512 + n, seed=n)
            for n in range(len(_LENGTHS))
        ]
        with recorded(scratch / "real/out") as recording:
            build_copies(models, len(models), scratch / "real", "local")
        replay.install(scratch / "stand-in", *recording)
        with emulated_cluster(arguments.nodes, arguments.cores, scratch / "stand-in") as address:
            report = build_copies(models, arguments.jobs, scratch / "emulated", address)
    print(describe(report))
    if report.core_usage.utilisation < LEAST_BUSY:
        raise SystemExit(f"that is less than {LEAST_BUSY:.0%}")


if __name__ == "__main__":
    main()
