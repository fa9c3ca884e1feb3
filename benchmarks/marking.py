"""How marking and encapsulation scale: `python -m benchmarks.marking [NODES ...]`.

Times are CPU seconds, the best of a few runs. Shapes are inferred beforehand, as in a build. "1 in 50
refused" puts the growing of clusters to work; with no refusal only repeats and the size limit cut.
"""

import argparse
import gc
import random
import tempfile
import time
from pathlib import Path

import onnx_ir as ir

from benchmarks import graphs
from benchmarks.decoder import write_decoder
from passes.clustering import ClusteringOptions, clusters_of, mark_for_compilation
from passes.folding import fold_shapes
from passes.shards import encapsulate

_REPEATS = 3


def _report(name: str, model: ir.Model, refused_share: float, before: float | None) -> float:
    """Prints one row, and returns the time that marking took."""
    shapes = fold_shapes(model)
    rng = random.Random(0)
    refusals = {node: "refused" for node in model.graph if rng.random() < refused_share}
    marking, encapsulation = [], []
    for _ in range(_REPEATS):
        gc.collect()
        start = time.process_time()
        mark_for_compilation(model, shapes, refusals.get, ClusteringOptions())
        marked = time.process_time()
        uses = encapsulate(model, shapes, [c.nodes for c in clusters_of(model) if c.reason is None])
        marking.append(marked - start)
        encapsulation.append(time.process_time() - marked)
    growth = f"{min(marking) / before:.1f}x" if before else ""
    distinct = len({use.shard.digest for use in uses})
    print(
        f"| {name} | {len(model.graph):,} | {min(marking):.3f} | {growth} | {min(encapsulation):.3f} "
        f"| {len(uses)} | {distinct} |",
        flush=True,
    )
    return min(marking)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    sizes = parser.parse_args().nodes
    print("| Graph | Nodes | Marking, s | Growth | Encapsulation, s | Clusters | Distinct |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for layers in (30, 126, 300):
            path = write_decoder(Path(folder, f"{layers}.onnx"), layers, width=64)
            _report(f"decoder, {layers} layers", ir.load(path), 0, None)
    for name, make in (("chain", graphs.chain), ("fan", graphs.fan), ("random", graphs.random_graph)):
        for suffix, share in (("", 0.0), (", 1 in 50 refused", 0.02)):
            before = None
            for size in sizes:
                before = _report(name + suffix, make(size), share, before)


if __name__ == "__main__":
    main()
