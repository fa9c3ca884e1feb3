"""Builds a manifest of many small jobs, and shows the driver's memory as they finish.

    python -m benchmarks.many_jobs --jobs 1000

Each job has its own weights. Every fifth brings a new graph to plan and link, and all share a few shards.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser
import psutil
import yaml

import farm
from farm.events import Event, JobEnded

_WIDTH = 8
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Abs")
_LAYERS = 5
_JOBS_PER_GRAPH = 5
_MIB = 1 << 20


def write_model(path: Path, number: int) -> None:
    """The digits of `number` choose the activations."""
    nodes = []
    for layer in range(_LAYERS):
        number, digit = divmod(number, len(_ACTIVATIONS))
        nodes.append(f"m{layer} = MatMul(x{layer}, w{layer}) x{layer + 1} = {_ACTIVATIONS[digit]}(m{layer})")
    signature = f"(float[1,{_WIDTH}] x0) => (float[1,{_WIDTH}] x{_LAYERS})"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18]> g {signature} {{ {" ".join(nodes)} }}'
    )
    weights = np.random.default_rng(list(path.name.encode())).normal(size=(_LAYERS, _WIDTH, _WIDTH))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(each.astype(np.float32), f"w{layer}")
        for layer, each in enumerate(weights)
    )
    onnx.save(model, path)


def write_manifest(folder: Path, count: int) -> Path:
    for number in range(count):
        write_model(folder / f"job{number}.onnx", number // _JOBS_PER_GRAPH)
    jobs = [{"name": f"job{number}", "model": f"job{number}.onnx"} for number in range(count)]
    options = {"min_cluster_size": 1, "max_cluster_size": 1}
    (folder / "jobs.yaml").write_text(yaml.safe_dump({"defaults": {"options": options}, "jobs": jobs}))
    return folder / "jobs.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1000)
    count = parser.parse_args().jobs
    finished = 0

    def watch(event: Event) -> None:
        nonlocal finished
        if isinstance(event, JobEnded):
            finished += 1
            if finished % max(count // 10, 1) == 0:
                print(f"{finished:6} jobs finished: {psutil.Process().memory_info().rss / _MIB:6.1f} MiB")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest, start = write_manifest(folder, count), time.perf_counter()
        report = farm.build(manifest, output=folder / "out", cache=folder / "cache", listener=watch)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"peak, with the whole report in memory: {peak / _MIB:.1f} MiB")
        print(
            f"{report.compiles} shards compiled by {len(report.core_usage.records)} tasks in {seconds:.0f} s"
        )
        if not (report.ok and all(farm.verify(folder / "out" / job.name).ok for job in report.jobs[::100])):
            raise SystemExit("a job failed, or its bundle is wrong")


if __name__ == "__main__":
    main()
