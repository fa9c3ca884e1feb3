"""What one session of MiniLM gains from a second calling thread, and what threads and variants cost in memory.

python -m benchmarks.serving --seconds 10
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

import farm
import farm_runtime

T = TypeVar("T")

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
LENGTHS = (32, 64, 128, 256)
WIDE = (4096, 32000)
_ROUNDS = 5


def sentence(length: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def megabytes() -> float:
    """Resident, so the mapped pages of the weights count too."""
    return psutil.Process().memory_info().rss / 1e6


def serve(bundle: Path, callers: int, seconds: float) -> tuple[float, float]:
    """Requests in a second, and the process's memory afterwards."""
    session, feeds = farm.load(bundle, threads=1), sentence(LENGTHS[0])
    session.run(None, feeds)

    def call_until(end: float) -> int:
        calls = 0
        while time.perf_counter() < end:
            session.run(None, feeds)
            calls += 1
        return calls

    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        calls = sum(pool.map(call_until, [start + seconds] * callers))
    return calls / (time.perf_counter() - start), megabytes()


def hold(bundle: Path, lengths: Sequence[int]) -> tuple[float, float]:
    """The process's memory after calls of these lengths, and the page faults of a steady call of the last."""
    session = farm.load(bundle)
    for length in lengths:
        feeds = sentence(length)
        for _ in range(3):
            session.run(None, feeds)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(_ROUNDS):
        session.run(None, feeds)
    return megabytes(), (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / _ROUNDS


def shrink(open_session: Callable[[], Any]) -> tuple[float, float]:
    """The process's memory after one large call, and after three seconds of small ones."""
    session, small = open_session(), sentence(LENGTHS[0])
    session.run(None, {name: np.repeat(ids, 32, 0) for name, ids in sentence(512).items()})
    peak, end = megabytes(), time.perf_counter() + 3
    while time.perf_counter() < end:
        session.run(None, small)
    return peak, megabytes()


def first_answer(open_session: Callable[[], Any]) -> float:
    """Seconds, for the wide product."""
    start = time.perf_counter()
    open_session().run(None, {"x": np.ones((1, WIDE[0]), np.float32)})
    return time.perf_counter() - start


def write_wide_product(path: Path) -> Path:
    import onnx.parser

    rows, columns = WIDE
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18]> g (float[1,{rows}] x) => (float[1,{columns}] y)'
        " { y = MatMul(x, w) }"
    )
    weight = np.random.default_rng(0).standard_normal(WIDE, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=path.with_suffix(".data").name)
    return path


def on_onnxruntime(model: Path) -> Any:
    """Imported late, like onnx, so that a bundle's process does not hold it."""
    from farm_runtime.engines.reference import onnxruntime

    return onnxruntime.InferenceSession(model)


def both_sides(model: str | Path, output: Path) -> dict[str, Callable[[], Any]]:
    from farm.model.source import Source

    report = farm.build(model, output=output, options={"min_cluster_size": 1})
    assert report.ok, report.jobs[0].error
    return {
        "bundle": partial(farm_runtime.load, output / report.jobs[0].name),
        "onnxruntime": partial(on_onnxruntime, Source.find(str(model)).path),
    }


def alone(measure: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of serving, for each number of callers")
    parser.add_argument("--output", type=Path, default=Path("build/serving"), help="where MiniLM is built")
    arguments = parser.parse_args()

    report = farm.build(MINILM, dims={"batch_size": 1, "sequence_length": LENGTHS}, output=arguments.output)
    assert report.ok, report.jobs[0].error
    bundle = arguments.output / report.jobs[0].name

    (one, one_memory), (two, two_memory) = (alone(serve, bundle, n, arguments.seconds) for n in (1, 2))
    print(f"{LENGTHS[0]} tokens, threads=1")
    print(f"  one caller     {one:6.1f} requests/s  {one_memory:6.1f} MB")
    print(f"  two callers    {two:6.1f} requests/s  {two_memory:6.1f} MB")
    print(f"                 {two / one:6.2f} times       {two_memory - one_memory:+6.1f} MB")
    (first, _), (every, faults) = (alone(hold, bundle, lengths) for lengths in (LENGTHS[:1], LENGTHS))
    print(f"one length       {first:6.1f} MB")
    print(
        f"lengths {', '.join(map(str, LENGTHS))}: {every - first:+.1f} MB; {faults:.0f} page faults in a steady call"
    )
    for side, open_session in both_sides(MINILM, arguments.output / "dynamic").items():
        peak, after = alone(shrink, open_session)
        print(f"32 x 512 tokens, {side}: {peak:.0f} MB, and {after:.0f} MB after 3 s of small calls")
    wide = write_wide_product(arguments.output / "wide.onnx")
    for side, open_session in both_sides(wide, arguments.output).items():
        print(f"first answer of {WIDE[0]} x {WIDE[1]}, {side}: {alone(first_answer, open_session):.2f} s")


if __name__ == "__main__":
    main()
