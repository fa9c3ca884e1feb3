"""How fast bundles run, from Python and with default options, beside onnxruntime's default session and OpenVINO's."""

import importlib
import random
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import farm
from benchmarks.measure import Samples
from benchmarks.workbench import Workbench, usual_dims
from farm.verifying.samples import generated_feeds
from farm_runtime.bundle.format import read_index
from farm_runtime.engines.reference import onnxruntime

Feeds = dict[str, Any]
Runner = Callable[[], Any]

MODELS = (
    "minilm",
    "bert",
    "gpt2",
    "vit",
    "wav2vec2",
    "resnet50",
    "efficientnet",
    "piper",
    "minilm-int8",
    "resnet50-qdq",
)
UNBOUND = {"minilm": ((1, 9), (1, 128), (32, 64)), "bert": ((1, 9), (1, 128), (32, 64))}
_PHONEMES = 101
_SECONDS_OF_A_TURN = 0.15
_SECONDS_OF_A_MODEL, _LEAST_ROUNDS = 6, 5
_SPINNING_SECONDS = 0.1
"""A peer's threads go on spinning after a call, at the cost of whatever runs next."""


@dataclass(frozen=True)
class Latency:
    name: str
    verdict: str
    times: Mapping[str, Samples] = field(default_factory=dict)

    def ratio(self, peer: str) -> float:
        """Round by round, so that a drifting machine cancels out."""
        rounds = zip(self.times["farm"].values, self.times[peer].values, strict=True)
        return statistics.median(own / other for own, other in rounds)

    def row(self) -> str:
        cells = [self.times["farm"].shown("ms", 1000)]
        for peer in PEERS:
            cells += (
                [self.times[peer].shown("ms", 1000), f"**{self.ratio(peer):.2f}**"]
                if peer in self.times
                else "--"
            )
        return f"| {self.name} | {' | '.join(cells)} | {self.verdict} |"


def table(bench: Workbench, names: Sequence[str], flags: Sequence[str]) -> Iterator[str]:
    """`flags` are those of `farm build`."""
    yield f"| Model | Farm | {' | Ratio | '.join(PEERS)} | Ratio | `farm verify` |\n|{'---|' * 7}"
    bound = []
    for name in (name for name in MODELS if name in names):
        bundle = _built(bench, name, usual_dims(name), flags)
        feeds = _phonemes() if name == "piper" else generated_feeds(read_index(bundle).variants[0].program, 0)
        bound.append(_measured(name, bundle, bench.model(name), feeds))
        yield bound[-1].row()
    means = [[each.ratio(peer) for each in bound if peer in each.times] for peer in PEERS]
    cells = (f"**{statistics.geometric_mean(ratios):.2f}**" if ratios else "-" for ratios in means)
    yield f"| Geometric mean | | | {' | | '.join(cells)} | |"
    for name in (name for name in UNBOUND if name in names):
        bundle = _built(bench, name, {}, flags)
        for shape in UNBOUND[name]:
            yield _measured(
                f"{name}, unbound, {shape[0]} x {shape[1]}", bundle, bench.model(name), _tokens(shape)
            ).row()


def _built(bench: Workbench, name: str, dims: Mapping[str, int], flags: Sequence[str]) -> Path:
    output = bench.fresh("out-latency")
    return output / bench.build(bench.model(name), dims, bench.cache, output, flags)[1].jobs[0].name


def _tokens(shape: tuple[int, int]) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 30000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _phonemes() -> Feeds:
    """With no noise, so that every runner makes equally long sound."""
    ids = np.zeros((1, _PHONEMES), np.int64)
    ids[0, 1::2] = np.random.default_rng(0).integers(14, 60, _PHONEMES // 2)
    return {"input": ids, "input_lengths": np.array([_PHONEMES]), "scales": np.array([0, 1, 0], np.float32)}


def _measured(name: str, bundle: Path, model: Path, feeds: Feeds) -> Latency:
    verdict = "agrees" if farm.verify(bundle, inputs=feeds).ok else "**differs**"
    return Latency(name, verdict, beside_peers(bundle, model, feeds, list(PEERS), _SECONDS_OF_A_MODEL))


def beside_peers(
    bundle: Path, model: Path, feeds: Feeds, peers: Sequence[str], seconds: float
) -> dict[str, Samples]:
    session = farm.load(bundle)
    runners: dict[str, Runner] = {"farm": lambda: session.run(None, feeds)}
    for peer in peers:
        try:
            runners[peer] = PEERS[peer](model, feeds)
            runners[peer]()
        except (ImportError, RuntimeError) as error:
            runners.pop(peer, None)
            print(f"{peer} did not run {model.name}: {str(error)[:300]}", file=sys.stderr)
    return take_turns(runners, seconds)


def _onnxruntime(model: Path, feeds: Feeds) -> Runner:
    session = onnxruntime.InferenceSession(model)
    return lambda: session.run(None, feeds)


def _openvino(model: Path, feeds: Feeds) -> Runner:
    request = openvino_request(model, feeds)
    return lambda: request.infer(feeds)


def openvino_request(model: Path, feeds: Feeds) -> Any:
    """For these very shapes, which is its best case. By default it computes in bfloat16 where the CPU can."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then sends nothing.
    openvino = importlib.import_module("openvino")

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    return core.compile_model(graph, "CPU").create_infer_request()


PEERS = {"onnxruntime": _onnxruntime, "OpenVINO": _openvino}


def take_turns(runners: Mapping[str, Runner], seconds: float = _SECONDS_OF_A_MODEL) -> dict[str, Samples]:
    """A short call gets one more before it, which wakes the threads and refills the CPU's caches."""
    first = next(iter(runners))
    calls = int(_SECONDS_OF_A_TURN / min(timeit.repeat(runners[first], number=1, repeat=2)))
    medians: dict[str, list[float]] = {label: [] for label in runners}
    order, end = random.Random(0), time.perf_counter() + seconds
    while len(medians[first]) < _LEAST_ROUNDS or time.perf_counter() < end:
        for label in order.sample(list(runners), len(runners)):
            time.sleep(_SPINNING_SECONDS)
            medians[label].append(
                statistics.median(timeit.repeat(runners[label], number=1, repeat=calls + 1)[calls > 0 :])
            )
    return {label: Samples(tuple(times)) for label, times in medians.items()}
