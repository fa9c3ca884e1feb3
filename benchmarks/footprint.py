"""Memory for a large model, and how planning and linking grow with the graph."""

import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.decoder import write_decoder
from benchmarks.workbench import Workbench, usual_dims
from farm.reporting.report import Report
from farm_runtime.bundle.format import read_index

_DRIVER = """
from farm.cli import main
try:
    main()
finally:
    # Not getrusage, whose peak starts at the size of the process that started this one.
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024)
"""
_PLANNING = (
    *("read_model", "load_graph", "upgrade_opset", "bind_dims", "fold_shapes", "mark_for_compilation"),
    *("encapsulate", "merge", "link"),
)


def large_model(bench: Workbench) -> str:
    folder = bench.fresh("large")
    folder.mkdir()
    model = write_decoder(folder / "large.onnx", 22, width=2048, vocabulary=16384)
    peak, report = _driver_peak(model, folder / "cache", folder / "out", [])
    index = read_index(folder / "out" / "large")
    weights = {
        step.shard: sum(index.parameters[number].length for number in step.parameters)
        for step in index.variants[0].program.steps
    }
    worst = max(report.core_usage.records, key=lambda r: r.peak_memory_bytes - 4 * weights.get(r.shard, 0))
    bench.fresh("large")
    return (
        f"| Memory, for {index.weights_length / 1e9:.1f} GB of weights | driver {peak / 1e6:.0f} MB; the worker"
        f" nearest its bound {worst.peak_memory_bytes / 1e6:.0f} MB, for a shard with"
        f" {weights[worst.shard] / 1e6:.0f} MB of weights |"
    )


def growth(bench: Workbench) -> Iterator[str]:
    """The shards are cached, so that only the driver works. Each run changes an option to be planned afresh."""
    cache, measured = bench.scratch / "cache-decoder-30", []
    bench.build(bench.model("decoder-30"), usual_dims("decoder-30"), cache, bench.fresh("out"))
    for layers in (30, 300):
        runs = [
            _driver_peak(
                bench.model(f"decoder-{layers}"), cache, bench.fresh("out"), [f"--set=fuel={10**6 + run}"]
            )
            for run in range(bench.runs)
        ]
        seconds = min(math.fsum(report.pass_times.get(name, 0) for name in _PLANNING) for _, report in runs)
        measured.append((runs[0][1].jobs[0].variants[0].nodes, seconds, max(peak for peak, _ in runs)))
    (few, short, small), (many, long, large) = measured
    yield (
        f"| Planning and linking, {few:,} and {many:,} nodes | {short:.2f} s and {long:.2f} s ({long / short:.1f}x);"
        f" {small / 1e6:.0f} MB and {large / 1e6:.0f} MB ({large / small:.1f}x) |"
    )


def _driver_peak(model: Path, cache: Path, output: Path, flags: list[str]) -> tuple[int, Report]:
    dims = [f"--dim={name}={size}" for name, size in usual_dims("decoder").items()]
    command = [
        sys.executable,
        "-c",
        _DRIVER,
        "build",
        model,
        *dims,
        "--cache",
        cache,
        "-o",
        output,
        "-q",
        *flags,
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return int(done.stdout.split()[-1]), Report.model_validate_json((output / "report.json").read_bytes())
