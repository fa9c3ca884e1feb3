"""Makes bad calls to every compiled op. Each must give onnxruntime's answer or a refusal.

python -m tests.bad_calls [--op Gather,TopK] [--forms 3] [--seed 0] [--stricter]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from passes.ops import RECORDS
from tests.bad_calls.examples import examples
from tests.bad_calls.trial import try_example
from tests.harness.building import Lab

_FOLDED_AWAY = {"CastLike", "Constant"}
_NEWER_THAN_ONNXRUNTIME = {"Expm1", "GeGLU", "Log1p", "SwiGLU"}
"""With nothing to check them against, no code of theirs ships by default."""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--op", help="only these ops, with commas between")
    parser.add_argument("--forms", type=int, default=3, help="of each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stricter", action="store_true", help="list what only onnxruntime answers")
    arguments = parser.parse_args()

    compiled = {op for record in RECORDS.values() if record.is_compiled for op in record.names.split()}
    ops = set(arguments.op.split(",")) if arguments.op else compiled - _FOLDED_AWAY - _NEWER_THAN_ONNXRUNTIME
    counts, reached = Counter(), set()
    for example in examples(arguments.forms, arguments.seed, ops):
        with tempfile.TemporaryDirectory() as folder:
            found = try_example(example, Lab(Path(folder)))
            if not (found.is_compiled or found.faults or example.op in reached):
                found = try_example(example.with_fixed_dims(), Lab(Path(folder)))
        counts.update(
            graphs=found.is_compiled, calls=found.calls, refused=found.refused, faults=len(found.faults)
        )
        reached |= {example.op} if found.is_compiled else set()
        if lines := [*found.faults, *(f"stricter: {line}" for line in found.stricter if arguments.stricter)]:
            print(example, *(f"    {' '.join(line.split())[:400]}" for line in lines), sep="\n", flush=True)
    print(
        f"{counts['calls']:,} calls to {counts['graphs']} graphs of {len(reached)} ops, each through a session and"
        f" an export. The sessions refused {counts['refused']:,}. Faults: {counts['faults']}"
    )
    if missed := sorted(ops - reached):
        print(f"No graph was compiled for {', '.join(missed)}")
    raise SystemExit(bool(counts["faults"] or missed))


if __name__ == "__main__":
    main()
