"""Measures the farm beside its peers, and prints the tables of docs/reference/performance.md.

python -m benchmarks [cold] [changes] [batch] [lengths] [latency] [footprint] [--only MODEL...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks import builds, footprint, latency, lengths
from benchmarks.chart import depth_chart
from benchmarks.workbench import DEPTHS, REAL, Workbench

SECTIONS = ("cold", "changes", "batch", "lengths", "latency", "footprint")
DECODERS = tuple(f"decoder-{depth}" for depth in DEPTHS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default"
    )
    parser.add_argument("--only", nargs="+", default=(*DECODERS, *REAL, *latency.MODELS), metavar="MODEL")
    parser.add_argument("--models", type=Path, default=Path("models"), help="where `make models` exported to")
    parser.add_argument("--exporter", choices=("torchscript", "dynamo"), default="dynamo")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw build time against depth in")
    parser.add_argument(
        "--build-flag", action="append", default=[], help="for latency, as --build-flag=--set=tuning=tune"
    )
    parser.add_argument("--cache", type=Path, help="where latency's builds are kept from one run to the next")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}")
    arguments.models.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as scratch:
        cache = arguments.cache or Path(scratch, "cache-latency")
        bench = Workbench(
            arguments.models.absolute(), Path(scratch), arguments.exporter, arguments.runs, cache
        )
        _measure(bench, arguments.sections or SECTIONS, arguments.only, arguments.chart, arguments.build_flag)


def _measure(
    bench: Workbench, sections: tuple[str, ...], names: list[str], chart: Path | None, flags: list[str]
) -> None:
    cold = {}
    if "cold" in sections:
        _say(builds.COLD_HEAD)
        for name in (name for name in (*DECODERS, *REAL) if name in names):
            cold[name] = builds.cold(bench, name)
            _say(cold[name].row())
    if chart and all(name in cold for name in DECODERS):
        labels = {
            "whole graph": "whole",
            "farm, starting Ray": "ray_included",
            "farm, Ray running": "ray_running",
        }
        series = {
            label: [statistics.median(getattr(cold[name], times)) for name in DECODERS]
            for label, times in labels.items()
        }
        chart.write_text(depth_chart(DEPTHS, series))
    if "latency" in sections:
        _say("")
        for row in latency.table(bench, names, flags):
            _say(row)
    if "lengths" in sections:
        # Any encoder of tokens will do, if it is named alone.
        for row in ("", *lengths.tables(bench, "bert" if "bert" in names else names[0])):
            _say(row)
    _say("\n| Case | Measured |\n|---|---|")
    for name in [name for name in ("decoder-126", "bert") if name in names and "changes" in sections]:
        for row in builds.after_changes(
            bench, name, statistics.median(cold[name].whole) if name in cold else None
        ):
            _say(row)
    if "batch" in sections:
        _say(builds.batch(bench))
    if "footprint" in sections:
        _say(footprint.large_model(bench))
        _say(*footprint.growth(bench))


def _say(line: str) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    main()
