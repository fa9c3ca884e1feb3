"""What further lengths of a model cost to build, and how their shared code runs beside static code."""

import json
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import farm
from benchmarks.latency import take_turns
from benchmarks.measure import Samples
from benchmarks.workbench import Workbench
from farm.reporting.report import Report
from farm.verifying.samples import generated_feeds
from farm_runtime.bundle.format import read_index

_LENGTHS = (16, 32, 64, 96, 128, 192, 256, 384)
_ONE, _FURTHER = 128, 48
_STATIC = ("--set=share_lengths=false",)


def tables(bench: Workbench, name: str) -> Iterator[str]:
    """The builds are cold, with Ray's start and stop, and take turns."""
    cases = {
        "one": (f"1 length, {_ONE}", (_ONE,), ()),
        "shared": (f"{len(_LENGTHS)} lengths", _LENGTHS, ()),
        "static": (f"{len(_LENGTHS)} lengths, with `share_lengths=false`", _LENGTHS, _STATIC),
    }
    times: dict[str, list[float]] = {case: [] for case in (*cases, "further")}
    compiles = {}
    for _ in range(bench.runs):
        for case, (_, lengths, flags) in cases.items():
            seconds, report = _build(bench, name, lengths, bench.fresh(f"lengths-{case}"), flags)
            times[case].append(seconds)
            compiles[case] = report.compiles
        seconds, report = _build(bench, name, (*_LENGTHS, _FURTHER), bench.scratch / "lengths-shared", ())
        times["further"].append(seconds)
        compiles["further"] = report.compiles
    labels = {case: label for case, (label, *_) in cases.items()} | {"further": "Then one length more"}
    yield f"| Build of {name} | Time | Against 1 length | Compiles |\n|---|---|---|---|"
    for case, label in labels.items():
        ratio = statistics.median(times[case]) / statistics.median(times["one"])
        yield f"| {label} | {Samples(tuple(times[case])).shown()} | **{ratio:.2f}x** | {compiles[case]} |"
    yield ""
    yield from _latencies(*(bench.scratch / f"lengths-{case}/out/{name}" for case in ("shared", "static")))
    for case in cases:
        bench.fresh(f"lengths-{case}")


def _build(
    bench: Workbench, name: str, lengths: Sequence[int], folder: Path, flags: Sequence[str]
) -> tuple[float, Report]:
    job = {
        "name": name,
        "model": str(bench.model(name)),
        "dims": {"batch_size": 1, "sequence_length": lengths},
    }
    folder.mkdir(exist_ok=True)
    (folder / "job.json").write_text(json.dumps({"jobs": [job]}))
    return bench.build(folder / "job.json", {}, folder / "cache", folder / "out", flags)


def _latencies(shared: Path, static: Path) -> Iterator[str]:
    """A ratio is the median of the rounds' own, so that a drifting machine cancels out."""
    sessions = {"shared": farm.load(shared), "static": farm.load(static)}
    yield "| Length | Shared code | Static code | Ratio |\n|---|---|---|---|"
    ratios = []
    for variant in read_index(static).variants:
        feeds = generated_feeds(variant.program, 0)
        runners = {label: partial(session.run, None, feeds) for label, session in sessions.items()}
        for run in runners.values():
            run()
        times = take_turns(runners)
        rounds = zip(times["shared"].values, times["static"].values, strict=True)
        ratios.append(statistics.median(own / other for own, other in rounds))
        cells = " | ".join(each.shown("ms", 1000) for each in times.values())
        yield f"| {variant.dims['sequence_length']} | {cells} | **{ratios[-1]:.2f}** |"
    yield f"| Geometric mean | | | **{statistics.geometric_mean(ratios):.2f}** |"
