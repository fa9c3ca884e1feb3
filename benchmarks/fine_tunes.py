"""Builds 30 fine-tunes of a reranker, with samples and accuracy gates, on a warm cache and a real Ray.

    python -m benchmarks.fine_tunes --models models

Each is the pretrained model with noise of its own on its matrices. The jobs have `share_weights`. Exits 1 unless the
driver and its relay spend under 5% of a further job's CPU time, and a build with nothing changed takes under 2 s.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import farm
from benchmarks.driver_cost import further_job
from benchmarks.standing_ray import standing_ray

_MOST_SHARE = 0.05
_MOST_UNCHANGED_SECONDS = 2.0
_UNCHANGED_RUNS = 5


def write_fine_tune(base: Path, path: Path, seed: int) -> Path:
    model, random = onnx.load(base), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2 and tensor.data_type == onnx.TensorProto.FLOAT:
            noise = 1 + random.standard_normal(tensor.dims[1], np.float32) / 100
            tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * noise).tobytes()
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def seconds_unchanged(folder: Path, cache: Path, address: str) -> float:
    """Of the whole command."""
    places = ["-o", "out", "--cache", str(cache), "--address", address]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "farm", "build", "-q", "jobs.yaml", *places], cwd=folder, check=True
    )
    seconds = time.perf_counter() - start
    jobs = json.loads((folder / "out/report.json").read_text())["jobs"]
    if not all(job["unchanged"] and len(job["variants"][0]["gates"]) == 2 for job in jobs):
        raise SystemExit("a job was built again, or its gates were not judged")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=Path, default=Path("models"), help="as `make models` fills it")
    parser.add_argument("--jobs", type=int, default=30)
    arguments = parser.parse_args()
    base = arguments.models.absolute() / "reranker-dynamo.onnx"
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as name, standing_ray() as address:
        scratch, cache = Path(name), Path(name, "cache")
        if not farm.build(base, output=scratch / "base", cache=cache, address=address).ok:
            raise SystemExit(f"{base} was not built")
        manifest = {
            "defaults": {
                "inputs": str(base.parent / "samples/reranker/tune-0.npz"),
                "expect": {"max_relative_error": 1e-4, "min_cosine": 0.9999},
                "options": {"share_weights": True},
            },
            "jobs": [
                {"model": str(write_fine_tune(base, scratch / f"job{n}.onnx", n))}
                for n in range(arguments.jobs)
            ],
        }
        cost = further_job(manifest, scratch, cache=str(cache), address=address)
        runs = [seconds_unchanged(scratch / "many", cache, address) for _ in range(_UNCHANGED_RUNS)]
    share, unchanged = cost.own / (cost.own + cost.workers), statistics.median(runs)
    print(
        cost.table(), f"\nThe driver and its relay spend {share:.1%} of a further job's CPU time.", sep="\n"
    )
    print(f"With nothing changed, the build takes {unchanged:.2f} s ({min(runs):.2f}-{max(runs):.2f}).")
    if share >= _MOST_SHARE or unchanged >= _MOST_UNCHANGED_SECONDS:
        raise SystemExit("a target is missed")


if __name__ == "__main__":
    main()
