"""Build times: cold, in a batch, and after a change, beside the whole-graph compiler."""

import compileall
import importlib
import json
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from benchmarks.baseline import WholeGraph
from benchmarks.measure import Samples, seconds_of
from benchmarks.standing_ray import standing_ray
from benchmarks.workbench import Workbench, iree_flags, usual_dims

_LONG_SECONDS = 60
"""A baseline that takes longer is run once."""
_LENGTHS = (32, 64, 128, 256)
_FINE_TUNES = 3


@dataclass
class ColdBuild:
    name: str
    flags: str = "same"
    whole: list[float] = field(default_factory=list)
    ray_running: list[float] = field(default_factory=list)
    ray_included: list[float] = field(default_factory=list)
    shards: str = ""

    def row(self) -> str:
        whole = Samples(tuple(self.whole))
        farm = [Samples(tuple(times)) for times in (self.ray_running, self.ray_included)]
        cells = [f"{each.shown()} | **{whole.median / each.median:.1f}x**" for each in farm]
        note = "" if self.flags == "same" else ", default flags"
        return f"| {self.name} | {self.shards} | {whole.shown()}{note} | {' | '.join(cells)} |"


COLD_HEAD = (
    "| Model | Clusters, distinct | Whole graph | Farm, Ray running | | Farm, with Ray's start and stop | |\n"
    "|---|---|---|---|---|---|---|"
)


def cold(bench: Workbench, name: str) -> ColdBuild:
    """The three take turns, so that a drifting machine treats them alike."""
    _compile_sources()
    result, whole = ColdBuild(name), bench.whole(name)
    for _ in range(bench.runs):
        if not result.whole or result.whole[0] < _LONG_SECONDS:
            result.whole.append(_whole_graph(bench, whole, result))
        with standing_ray() as address:
            time.sleep(3)  # Ray's own start-up goes on for a while after it answers.
            result.ray_running.append(_cold_farm(bench, name, result, ["--address", address]))
        result.ray_included.append(_cold_farm(bench, name, result, []))
    return result


def _compile_sources() -> None:
    """As pip does for a wheel, the baseline's included. A checkout has no bytecode under PYTHONDONTWRITEBYTECODE."""
    for package in ("farm", "farm_runtime", "passes", "workers"):
        compileall.compile_dir(importlib.import_module(package).__path__[0], quiet=1)


def _whole_graph(bench: Workbench, whole: WholeGraph, result: ColdBuild) -> float:
    """Flags that fail cost the baseline nothing."""
    bench.fresh("nothing")
    importing = seconds_of(whole.import_command())
    if result.flags == "same":
        try:
            return importing + seconds_of(whole.compile_command(iree_flags()))
        except RuntimeError:
            result.flags = "default"
    return importing + seconds_of(whole.compile_command(iree_flags(tuned=False)))


def _cold_farm(bench: Workbench, name: str, result: ColdBuild, flags: Sequence[str]) -> float:
    cache, output = bench.fresh(f"cache-{name}"), bench.fresh("out")
    seconds, report = bench.build(bench.model(name), usual_dims(name), cache, output, flags)
    variant = report.jobs[0].variants[0]
    result.shards = f"{variant.clusters}, {variant.distinct_clusters}"
    return seconds


def after_changes(bench: Workbench, name: str, whole_seconds: float | None) -> Iterator[str]:
    _compile_sources()
    model, dims = _copy(bench.model(name), bench.fresh("changing")), usual_dims(name)
    cache, output = bench.scratch / f"cache-{name}", bench.fresh("out")
    bench.build(model, dims, cache, output)
    unchanged = Samples(tuple(bench.build(model, dims, cache, output)[0] for _ in range(5)))
    ratio = f", {whole_seconds / unchanged.median:.0f}x the whole graph's speed" if whole_seconds else ""
    yield f"| {name}: nothing changed | {unchanged.shown()}{ratio} |"

    copies, rebuilds = [], []
    for seed in range(bench.runs):
        data = _fine_tune(model, seed)
        copies.append(seconds_of(["cp", "--reflink=never", data, bench.fresh("nothing").with_name("copy")]))
        (bench.scratch / "copy").unlink()
        seconds, report = bench.build(model, dims, cache, output)
        assert not report.jobs[0].unchanged
        rebuilds.append(seconds)
    yield (
        f"| {name}: new weights | {Samples(tuple(rebuilds)).shown()}, {report.compiles} compiles,"
        f" {report.links} links; `cp` of the weights takes {Samples(tuple(copies)).shown()} |"
    )

    _edit_one_layer(model)
    seconds, report = bench.build(model, dims, cache, output)
    nodes = [shard.nodes for shard in report.jobs[0].variants[0].shards if shard.origin == "compiled"]
    yield f"| {name}: one layer edited | {Samples((seconds,)).shown()}; compiled shards of {nodes} nodes |"


def batch(bench: Workbench) -> str:
    """Fine-tunes of BERT at several lengths, against `make -j2` over the baseline."""
    folder = bench.fresh("batch")
    models = [_copy(bench.model("bert"), folder / f"tune{n}") for n in range(_FINE_TUNES)]
    for seed, model in enumerate(models):
        _fine_tune(model, seed)
    wholes = [
        WholeGraph.prepare(model, {"batch_size": 1, "sequence_length": length}, folder / f"whole{n}-{length}")
        for n, model in enumerate(models)
        for length in _LENGTHS
    ]
    seconds_of(wholes[0].import_command())
    flags = iree_flags(tuned=wholes[0].try_compile(iree_flags(), "probe"))
    rules = [f"job{n}:\n\t{whole.script(flags)}" for n, whole in enumerate(wholes)]
    (folder / "Makefile").write_text(
        "\n".join([f"all: {' '.join(f'job{n}' for n in range(len(rules)))}", *rules])
    )
    bench.fresh("nothing")
    baseline = seconds_of(["make", "-j2", "-C", folder])
    dims = {"batch_size": 1, "sequence_length": _LENGTHS}
    jobs = [{"name": model.parent.name, "model": str(model), "dims": dims} for model in models]
    (folder / "batch.json").write_text(json.dumps({"jobs": jobs}))
    farm = Samples(
        tuple(
            bench.build(folder / "batch.json", {}, bench.fresh("cache-batch"), bench.fresh("out"))[0]
            for _ in range(bench.runs)
        )
    )
    bench.fresh("batch")
    return (
        f"| {_FINE_TUNES} fine-tunes of BERT at {len(_LENGTHS)} lengths, cold, with Ray's start and stop"
        f" | {farm.shown()}; `make -j2` of the baseline {Samples((baseline,)).shown()}:"
        f" **{baseline / farm.median:.1f}x** |"
    )


def _copy(model: Path, folder: Path) -> Path:
    """With all weights in one file beside it."""
    folder.mkdir(parents=True)
    data = model.with_name(f"{model.name}.data")
    if data.exists():
        shutil.copy(data, folder)
        return Path(shutil.copy(model, folder))
    onnx.save(onnx.load(model), folder / model.name, save_as_external_data=True, location=data.name)
    return folder / model.name


def _fine_tune(model: Path, seed: int) -> Path:
    """Scales every weight matrix a little, in place. Returns the file that holds them."""
    data = model.with_name(f"{model.name}.data")
    for tensor in onnx.load(model, load_external_data=False).graph.initializer:
        if tensor.external_data and tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 2:
            offset = onnx.external_data_helper.ExternalDataInfo(tensor).offset or 0
            weights = np.memmap(data, np.float32, "r+", offset, tuple(tensor.dims))
            weights *= 1 + (seed + 1) / 1000
    return data


def _edit_one_layer(model: Path) -> None:
    """Swaps the activation of the middle layer."""
    proto = onnx.load(model, load_external_data=False)
    activations = [node for node in proto.graph.node if node.op_type in ("Sigmoid", "Erf")]
    activations[len(activations) // 2].op_type = "Tanh"
    onnx.save(proto, model)
