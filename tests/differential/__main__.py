"""The differential fuzzer: python -m tests.differential --graphs 2000 --seed 0. See docs/internals/testing.md."""

import argparse
import contextlib
import itertools
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from tests.differential.graphs import FAMILY, generate
from tests.differential.trial import Trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="of the first graph; the others follow it")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="just these graphs")
    parser.add_argument("--pack", type=int, default=10, help="graphs in one model")
    parser.add_argument(
        "--options", type=json.loads, default={}, help='as JSON; {"fuel": 0} tries the passes alone'
    )
    parser.add_argument("--bind", action="store_true", help="build a variant for the sizes of each feed")
    parser.add_argument("--ray", action="store_true", help="build on a Ray, which any release can")
    parser.add_argument("--show", action="store_true", help="print the graphs, and build nothing")
    arguments = parser.parse_args()
    seeds = arguments.only or range(arguments.seed, arguments.seed + arguments.graphs)
    np.seterr(all="ignore")
    if arguments.show:
        print(*(onnx.printer.to_text(generate(seed).model) for seed in seeds), sep="\n")
        return 0
    kinds = Counter()
    with tempfile.TemporaryDirectory() as folder, workers(arguments.ray) as address:
        trial = Trial(Path(folder), arguments.options, address, arguments.bind)
        for _, pack in itertools.groupby(
            seeds, lambda seed: (seed // FAMILY, seed % FAMILY // arguments.pack)
        ):
            graphs = [generate(seed) for seed in pack]
            for finding in trial.findings(graphs):
                kinds[finding.kind] += 1
                print(
                    f"{finding.kind}: seed {', '.join(map(str, finding.seeds))}: {finding.detail}", flush=True
                )
            print(f"up to seed {graphs[-1].seed}: {listed(trial.counts)}", file=sys.stderr, flush=True)
    print(listed(trial.counts))
    outcomes = ", ".join(f"{kinds[kind]} {kind}" for kind in ("wrong", "refused", "last resort"))
    print(f"{len(seeds):,} graphs from seed {seeds[0]}: {outcomes}")
    return int(bool(kinds))


def listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


@contextlib.contextmanager
def workers(on_ray):
    """Yields the address to build on."""
    if on_ray:
        from benchmarks.standing_ray import standing_ray

        with standing_ray() as address:
            yield address
    else:
        from tests.harness.local_workers import local_workers

        with local_workers(slots=1):
            yield None


if __name__ == "__main__":
    sys.exit(main())
