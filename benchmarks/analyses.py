"""How the memory analyses scale with and without their caps, and what real models spend.

    python -m benchmarks.analyses                 # chains, fans and random graphs
    python -m benchmarks.analyses MODEL.onnx ...  # whole models, as one shard each

Exits 1 if a capped plan takes more than 15 times as long for 10 times the nodes.
"""

import argparse
import gc
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from benchmarks.graphs import chain, fan, random_graph
from farm.model.source import Source
from passes.analyses import ANALYSES, Allowances, MemoryPlan, Step, plan_memory

NODE_COUNTS = (1_000, 10_000, 100_000)
MOST_GROWTH = 15
# What a dim counts as where a model does not state it.
UNKNOWN_DIM = 128
UNCAPPED = Allowances(sampling_rate=None)


class _OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class _Problem:
    steps: list[Step]
    sizes: dict[str, int]
    outputs: list[str]


@dataclass(frozen=True)
class _Run:
    plan: MemoryPlan
    seconds: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def _problem(model: ir.Model) -> _Problem:
    def size(value: ir.Value) -> int:
        dims = (UNKNOWN_DIM,) if value.shape is None else value.shape.dims
        return 4 * math.prod(dim if isinstance(dim, int) else UNKNOWN_DIM for dim in dims)

    graph = model.graph
    steps = [
        Step(tuple(str(v.name) for v in node.inputs if v), tuple(str(v.name) for v in node.outputs))
        for node in graph
    ]
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return _Problem(steps, {str(v.name): size(v) for v in values}, [str(v.name) for v in graph.outputs])


def _run(problem: _Problem, allowances: Allowances) -> _Run:
    seconds = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        seconds[name] = time.process_time() - start

    gc.collect()
    return _Run(plan_memory(problem.steps, problem.sizes, problem.outputs, allowances, timed), seconds)


def _best_run(problem: _Problem, allowances: Allowances) -> _Run:
    return min((_run(problem, allowances) for _ in range(5)), key=lambda run: run.total)


def _uncapped_run(problem: _Problem, limit: float) -> _Run | None:
    """None if it takes more than `limit` CPU seconds."""

    def interrupt(*_: object) -> None:
        raise _OutOfTimeError

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, limit)
    try:
        return _run(problem, UNCAPPED)
    except _OutOfTimeError:
        return None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _describe(run: _Run) -> str:
    cells = [
        f"{run.seconds[s.analysis]:.3f} s, {s.spent:,}{' capped' if s.capped else ''}"
        for s in run.plan.spending
    ]
    return " | ".join([f"{run.total:.3f} s", *cells, f"{run.plan.arena_bytes / run.plan.peak_bytes:.2f}"])


def _print_header(*columns: str) -> None:
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))


def measure_scaling(limit: float) -> bool:
    _print_header("graph", "nodes", "caps", "CPU time", *ANALYSES, "arena / peak")
    near_linear = True
    for make in (chain, fan, random_graph):
        previous = math.inf
        for nodes in NODE_COUNTS:
            problem = _problem(make(nodes))
            capped, uncapped = _best_run(problem, Allowances()), _uncapped_run(problem, limit)
            row = f"| {make.__name__} | {nodes:,} |"
            print(row, "default |", _describe(capped), "|")
            print(row, "none |", _describe(uncapped) if uncapped else f"over {limit:g} s", "|", flush=True)
            if capped.total > MOST_GROWTH * previous:
                print(row, f"grew {capped.total / previous:.1f} times, more than {MOST_GROWTH} |")
                near_linear = False
            previous = capped.total
    return near_linear


def measure_models(names: list[str]) -> None:
    _print_header("model", "nodes", "CPU time", *ANALYSES, "arena / peak")
    for name in names:
        problem = _problem(ir.load(Source.find(name).path))
        print(f"| {name} | {len(problem.steps):,} |", _describe(_best_run(problem, Allowances())), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the memory analyses, with and without their caps.")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--limit", type=float, default=20, help="CPU seconds for each uncapped run")
    arguments = parser.parse_args()
    if arguments.models:
        measure_models(arguments.models)
    elif not measure_scaling(arguments.limit):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
