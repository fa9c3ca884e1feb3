"""Compares each compiled op with onnxruntime on the values that ops are weak on.

python -m tests.sweep [--op Sin,Cos] [--sample 200] [--fallbacks] [--target vulkan]
"""

import argparse
import random
from collections import Counter
from pathlib import Path

from tests.sweep.cases import all_cases
from tests.sweep.sweeping import sweep


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--op", help="only these ops, with commas between")
    parser.add_argument("--sample", type=int, help="only this many cases, drawn by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fallbacks", action="store_true", help="also list the cases that are not compiled")
    parser.add_argument("--without-kernels", dest="kernels", action="store_false", help="only IREE's code")
    parser.add_argument("--target", default="host", help="one that this machine can run")
    parser.add_argument("--keep", type=Path, default=Path("build/sweep"), help="where compiled code is kept")
    arguments = parser.parse_args()

    cases = all_cases()
    if arguments.op:
        if unknown := set(arguments.op.split(",")) - {case.op for case in cases}:
            parser.error(f"no case for {', '.join(sorted(unknown))}")
        cases = [case for case in cases if case.op in arguments.op.split(",")]
    if arguments.sample:
        cases = random.Random(arguments.seed).sample(cases, min(arguments.sample, len(cases)))
    counts, limits = Counter(), Counter()
    how = {"by_op": not arguments.sample, "kernels": arguments.kernels, "target": arguments.target}
    for outcome in sweep(cases, arguments.keep, **how):
        counts[outcome.status] += 1
        limits.update(outcome.limits)
        if outcome.status == "wrong" or (arguments.fallbacks and outcome.status in ("refused", "rejected")):
            print(f"{outcome.status}: {outcome.case}\n    {outcome.detail}", flush=True)
    del counts["invalid"]
    print(
        f"{counts.total()} cases that onnxruntime runs:",
        ", ".join(f"{n} {kind}" for kind, n in counts.most_common()),
    )
    for name, count in limits.most_common():
        print(f'{count} of the right ones meet the limit "{name}"')
    raise SystemExit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
