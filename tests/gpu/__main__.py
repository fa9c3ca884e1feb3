"""The first half: builds the bundles, and puts them in a folder with their right answers and the runtime."""

import argparse
import itertools
import json
import platform
import random
import shutil
import sys
import tempfile
from pathlib import Path

import msgpack
import onnx

import farm
from benchmarks.operators import arrays_of, ops_by_name, passes_on_onnxruntime, plain_cases
from farm.targets import resolve_target
from tests.gpu.models import model_cases
from tests.gpu.wheels import merge_wheels
from workers.iree_backend.compile.probe import describe_device

MOST_BYTES = 60 << 20
LEAST_COMPILED = 0.5
"""The share of the sampled operator tests that must compile whole. The others would not test the GPU."""


def operator_cases(count):
    """One test for each of so many ops, drawn with a fixed seed."""
    cases, seen = plain_cases(), set()
    ops = ops_by_name(cases)

    def is_wanted(case):
        if ops[case.name] in seen or not passes_on_onnxruntime(case):
            return False
        seen.add(ops[case.name])
        return True

    return list(itertools.islice(filter(is_wanted, random.Random(0).sample(cases, len(cases))), count))


def build(cases, target, bundles, cache):
    """Gives, for each case that is not compiled whole, the reason."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for case in cases:
            onnx.save(case.model, folder / f"{case.name}.onnx")
        jobs = [{"name": case.name, "model": f"{case.name}.onnx", "targets": [target]} for case in cases]
        (folder / "jobs.json").write_text(json.dumps({"jobs": jobs}))
        report = farm.build(
            folder / "jobs.json", options={"min_cluster_size": 1}, output=folder / "out", cache=cache
        )
        if not report.ok:
            sys.exit("\n".join(f"{job.name}: {job.error}" for job in report.jobs if job.error))
        left_out = {}
        for job in report.jobs:
            (variant,) = job.variants
            if variant.shards and not variant.fallbacks:
                shutil.copytree(folder / "out" / job.name, bundles / job.name)
            else:
                causes = (f"{each.op}: {each.reason}" for each in variant.fallbacks if each.is_cause)
                left_out[job.name] = next(causes, "it has nothing to compute")
        return left_out


def answers(case):
    def packed(values):
        return [(each.dtype.name, each.shape, each.tobytes()) for each in arrays_of(values)]

    names = [value.name for value in case.model.graph.input]
    calls = [(dict(zip(names, packed(ins), strict=False)), packed(outs)) for ins, outs in case.data_sets]
    return msgpack.packb({"calls": calls, "rtol": case.rtol, "atol": case.atol})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ops", type=int, default=40, help="how many operator tests to draw")
    parser.add_argument(
        "--pythons", nargs="+", default=["3.11", "3.12", "3.13", "3.14"], help="the oldest first"
    )
    parser.add_argument("--cache", type=Path, default=Path("build/gpu-cache"))
    arguments = parser.parse_args()
    folder, target = arguments.folder, resolve_target(arguments.target)
    if target.is_cpu:
        parser.error(f"{target.name} is not a GPU")

    (folder / "contents.json").unlink(missing_ok=True)  # Until this build is whole, the second half fails.
    for part in ("bundles", "answers"):
        shutil.rmtree(folder / part, ignore_errors=True)
        (folder / part).mkdir(parents=True)
    models = model_cases(with_float16="fp16" in describe_device(target.flags).types)
    operators = operator_cases(arguments.ops)
    left_out = build([*models, *operators], target.name, folder / "bundles", arguments.cache)
    for name, reason in left_out.items():
        print(f"left out {name}: {' '.join(reason.split())[:160]}")
    if missing := [case.name for case in models if case.name in left_out]:
        sys.exit(f"these models were not compiled whole: {', '.join(missing)}")
    if len(left_out) > (1 - LEAST_COMPILED) * len(operators):
        sys.exit(f"{len(left_out)} of {len(operators)} operator tests were not compiled whole")

    cases = [case for case in (*models, *operators) if case.name not in left_out]
    for case in cases:
        (folder / "answers" / f"{case.name}.msgpack").write_bytes(answers(case))
    merge_wheels(folder / "wheels.zip", arguments.pythons)
    shutil.copy(Path(__file__).with_name("run.py"), folder)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    if size > MOST_BYTES:
        sys.exit(f"{folder} takes {size / 2**20:.1f} MiB, which is over {MOST_BYTES >> 20}")
    contents = {
        "target": target.name,
        "driver": target.driver,
        "pythons": arguments.pythons,
        "machine": platform.machine(),
        "cases": [case.name for case in cases],
    }
    (folder / "contents.json").write_text(json.dumps(contents, indent=1))
    print(
        f"{len(cases)} bundles in {size / 2**20:.1f} MiB. On a machine with the GPU: python3 {folder}/run.py"
    )


if __name__ == "__main__":
    main()
