"""Builds each export with no flags and an empty cache, times it beside its peers, and prints the table.

Each row's bundle and figures stay in the output folder, so a run that was cut short goes on where it stopped.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

import farm
from benchmarks.architectures.catalogue import ARCHITECTURES, EXPORTERS, Input, export_path, refusal_path
from benchmarks.latency import PEERS, Feeds, Latency, beside_peers
from benchmarks.measure import seconds_of
from benchmarks.workbench import FARM
from farm.reporting.report import Report

_SECONDS_OF_A_ROW = 3
_HEAD = ("Architecture", "Exporter", "Fall back", "Shards checked", "Workers' CPU", "Peak memory", "Time")


@dataclass(frozen=True)
class Built:
    nodes: int
    fallback_nodes: int
    shards: int
    checked: int
    cpu_seconds: float
    peak_bytes: int
    agrees: bool


@dataclass(frozen=True)
class Row:
    name: str
    exporter: str
    models: Path
    output: Path

    @property
    def model(self) -> Path:
        return export_path(self.models, self.name, self.exporter)

    @property
    def folder(self) -> Path:
        return self.output / self.model.stem

    @property
    def bundle(self) -> Path:
        return self.folder / self.model.stem

    @property
    def built(self) -> Built | None:
        path = self.folder / "built.json"
        return TypeAdapter(Built).validate_json(path.read_bytes()) if path.exists() else None

    @property
    def latency(self) -> Latency | None:
        path = self.folder / "latency.json"
        return TypeAdapter(Latency).validate_json(path.read_bytes()) if path.exists() else None

    def feeds(self) -> Feeds:
        return {name: _drawn(spec) for name, spec in ARCHITECTURES[self.name].inputs.items()}

    def build(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache:
            seconds_of([FARM, "build", self.model, "--cache", cache, "-o", self.folder])
        report = Report.model_validate_json((self.folder / "report.json").read_bytes())
        (variant,) = report.jobs[0].variants
        built = Built(
            nodes=variant.nodes,
            fallback_nodes=variant.fallback_nodes,
            shards=len(variant.shards),
            checked=sum(shard.check == "passed" for shard in variant.shards),
            cpu_seconds=report.core_usage.cpu_seconds,
            peak_bytes=max(record.peak_memory_bytes for record in report.core_usage.records),
            agrees=farm.verify(self.bundle, inputs=self.feeds()).ok,
        )
        (self.folder / "built.json").write_bytes(TypeAdapter(Built).dump_json(built))

    def time(self, peers: Sequence[str]) -> None:
        times = beside_peers(self.bundle, self.model, self.feeds(), peers, _SECONDS_OF_A_ROW)
        (self.folder / "latency.json").write_bytes(
            TypeAdapter(Latency).dump_json(Latency(self.name, "", times))
        )

    def cells(self) -> list[str]:
        built, latency = self.built, self.latency
        if built is None:
            is_refused = refusal_path(self.models, self.name, self.exporter).exists()
            return ["the exporter fails" if is_refused else "**not built**"]
        cells = [
            f"{built.fallback_nodes} of {built.nodes}",
            f"{built.checked} of {built.shards}",
            f"{built.cpu_seconds:.0f} s",
            f"{built.peak_bytes / 1e9:.2f} GB",
            f"{latency.times['farm'].median * 1000:.3g} ms" if latency else "-",
        ]
        cells += [
            f"{latency.ratio(peer):.2f}" if latency and peer in latency.times else "-" for peer in PEERS
        ]
        return [*cells, "agrees" if built.agrees else "**differs**"]


def _drawn(spec: Input) -> NDArray[Any]:
    random = np.random.default_rng(0)
    if spec.holds == "floats":
        return random.standard_normal(spec.shape, np.float32)
    return random.integers(100, 1000, spec.shape) if spec.holds == "tokens" else np.ones(spec.shape, np.int64)


def _table(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    yield [*_HEAD, *(f"To {peer}" for peer in PEERS), "`farm verify`"]
    yield ["---", "---", *["--:"] * (len(_HEAD) - 2 + len(PEERS)), "---"]
    yield from ([row.name, row.exporter, *row.cells()] for row in rows)
    timed = [latency for row in rows if (latency := row.latency)]
    ratios = [[each.ratio(peer) for each in timed if peer in each.times] for peer in PEERS]
    means = (f"**{statistics.geometric_mean(each):.2f}**" if each else "-" for each in ratios)
    yield ["Geometric mean", *[""] * (len(_HEAD) - 1), *means, ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phases", nargs="+", choices=("build", "time", "table"))
    parser.add_argument("--models", type=Path, default=Path("models/architectures"), metavar="DIR")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/architectures"), metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES, metavar="NAME")
    parser.add_argument("--exporter", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--again", action="store_true", help="also for the rows that have their figures")
    arguments = parser.parse_args()
    rows = [
        Row(name, exporter, arguments.models, arguments.output)
        for name in arguments.only
        for exporter in arguments.exporter
    ]
    for row in rows if "build" in arguments.phases else ():
        if row.model.exists() and (arguments.again or not row.built):
            try:
                row.build()
            except RuntimeError as error:
                print(error, file=sys.stderr)
    for row in rows if "time" in arguments.phases else ():
        if row.built and (arguments.again or not row.latency):
            row.time(arguments.peers)
    for cells in _table(rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
