"""How fast the results run: the farm's bundle, the whole graph's module, and onnxruntime."""

import random
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as runtime
import numpy as np

import farm
from benchmarks.measure import Samples, seconds_of
from benchmarks.workbench import Workbench, iree_flags, usual_dims
from farm.verifying.samples import generated_feeds
from farm_runtime.bundle.format import read_index
from farm_runtime.engines.reference import onnxruntime  # type: ignore[attr-defined]  # With its telemetry off.

Runner = Callable[[], Any]
_ROUNDS = 25
_CALLS = 3
_SPINNING_SECONDS = 0.1
"""onnxruntime's threads go on spinning after a call, at the cost of whatever runs next."""

HEAD = (
    "| Model | Farm | Whole graph, same flags | Ratio | Farm, `tuning=tune` | Whole graph, IREE's defaults"
    " | Gain | onnxruntime |\n|---|---|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class Latency:
    name: str
    times: Mapping[str, Samples]

    def ratio(self, slower: str, faster: str) -> float | None:
        """Round by round, so that a drifting machine cancels out."""
        if slower not in self.times or faster not in self.times:
            return None
        rounds = zip(self.times[slower].values, self.times[faster].values, strict=True)
        return statistics.median(slow / fast for slow, fast in rounds)

    def row(self) -> str:
        def shown(name: str) -> str:
            return self.times[name].shown("ms", 1000) if name in self.times else "-"

        same, gain = self.ratio("farm", "whole"), self.ratio("defaults", "tuned")
        cells = [shown("farm"), shown("whole"), f"**{same:.2f}**" if same else "-"]
        cells += [
            shown("tuned"),
            shown("defaults"),
            f"**{gain:.2f}x**" if gain else "-",
            shown("onnxruntime"),
        ]
        return f"| {self.name} | {' | '.join(cells)} |"


def latency(bench: Workbench, name: str, *, tune: bool) -> Latency:
    model, cache, whole = bench.model(name), bench.scratch / f"cache-{name}", bench.whole(name)
    bundles = {}
    for label, flags in {"farm": [], **({"tuned": ["--set=tuning=tune"]} if tune else {})}.items():
        output = bench.fresh(f"out-{label}")
        bundles[label] = output / bench.build(model, usual_dims(name), cache, output, flags)[1].jobs[0].name
    feeds = generated_feeds(read_index(bundles["farm"]).variants[0].program, 128)
    reference = onnxruntime.InferenceSession(model)
    runners = {label: _bundle_runner(bundle, feeds) for label, bundle in bundles.items()}
    if not whole.weights.exists():
        seconds_of(whole.import_command())
    if whole.module().exists() or whole.try_compile(iree_flags(tuned=True), "model"):
        runners["whole"] = _module_runner(whole.module(), whole.weights, feeds)
    if tune and whole.try_compile(iree_flags(tuned=False), "defaults"):
        runners["defaults"] = _module_runner(whole.module("defaults"), whole.weights, feeds)
    expected = reference.run(None, feeds)[0]
    for label, run in runners.items():
        np.testing.assert_allclose(run()[0], expected, rtol=2e-3, atol=2e-3, err_msg=f"{name}: {label}")
    return Latency(name, _take_turns(runners | {"onnxruntime": lambda: reference.run(None, feeds)}))


def _take_turns(runners: Mapping[str, Runner]) -> dict[str, Samples]:
    medians: dict[str, list[float]] = {label: [] for label in runners}
    order = random.Random(0)
    for _ in range(_ROUNDS):
        for label in order.sample(list(runners), len(runners)):
            _warm_up, *times = timeit.repeat(runners[label], number=1, repeat=1 + _CALLS)
            medians[label].append(statistics.median(times))
            if label == "onnxruntime":
                time.sleep(_SPINNING_SECONDS)
    return {label: Samples(tuple(times)) for label, times in medians.items()}


def _bundle_runner(bundle: Path, feeds: Mapping[str, Any]) -> Runner:
    session = farm.load(bundle)
    return lambda: session.run(None, feeds)


def _module_runner(module: Path, weights: Path, feeds: Mapping[str, Any]) -> Runner:
    """Through IREE's own Python API, from host arrays to host arrays, as `run` is."""
    config, index = runtime.Config("local-task"), runtime.ParameterIndex()
    index.load(str(weights))
    parameters = runtime.create_io_parameters_module(config.vm_instance, index.create_provider(scope="model"))
    compiled = runtime.VmModule.copy_buffer(config.vm_instance, module.read_bytes())
    hal = runtime.create_hal_module(config.vm_instance, config.device)
    loaded = runtime.load_vm_modules(parameters, hal, compiled, config=config)[-1]
    main = loaded[next(name for name in compiled.function_names if "$" not in name and name != "__init")]

    def run() -> list[Any]:
        results = main(*feeds.values())
        return [result.to_host() for result in (results if isinstance(results, tuple) else (results,))]

    return run
