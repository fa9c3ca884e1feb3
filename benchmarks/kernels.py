"""Each family of kernels on one core, as a share of that core's peak of float32 arithmetic.

python -m benchmarks.kernels
"""

import math
import subprocess
import tempfile
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import farm
from farm.measuring.profile import profile_bundle
from farm.targets import resolve_target
from farm_runtime.engines.iree_module import LoneShard
from passes.shapes import Expr
from workers.iree_backend.kernels.cpus import cpu_for
from workers.iree_backend.kernels.families.kernel import CpuKernel, Grid
from workers.iree_backend.kernels.routine import EXECUTABLE, executable, routine
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.terms import number
from workers.iree_backend.kernels.writing.views import Buffer
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.fast_functions import fma
from workers.iree_backend.mlir.tools import stock_compiler

_CHAINS, _STEPS = 12, 2_000_000
_OWN_WORK = ("attention", "product", "window", "winograd")


@dataclass(frozen=True)
class Case:
    name: str
    inputs: str
    body: str
    weights: np.ndarray[Any, Any] | None
    products: int
    """Multiplications in the plain algorithm."""


def _cases() -> Iterator[Case]:
    def floats(*shape: int) -> np.ndarray[Any, Any]:
        return np.full(shape, 0.01, np.float32)

    def convolution(name: str, x: Sequence[int], w: Sequence[int], settings: str, places: int) -> Case:
        op = "ConvTranspose" if "Transposed" in name else "Conv"
        return Case(
            name, f"float{list(x)} x", f"y = {op}<{settings}>(x, w)", floats(*w), math.prod(w) * places
        )

    count, weights = 128 * 768 * 3072, floats(768, 3072)
    yield Case("Product, 128 x 768 x 3072", "float[128,768] x", "y = MatMul(x, w)", weights, count)
    yield Case(
        "The same, float16 weights",
        "float16[128,768] x",
        "y = MatMul(x, w)",
        weights.astype(np.float16),
        count,
    )
    yield Case(
        "The same, int8", "uint8[128,768] x", "y = MatMulInteger(x, w)", np.ones((768, 3072), np.int8), count
    )
    yield convolution(
        "Convolution 1x1, 512 to 128 at 28x28", (1, 512, 28, 28), (128, 512, 1, 1), "group=1", 28 * 28
    )
    same = "pads=[1,1,1,1]"
    yield convolution(
        "Convolution 3x3, 256 at 14x14 (Winograd)", (1, 256, 14, 14), (256, 256, 3, 3), same, 14 * 14
    )
    yield convolution(
        "The same from 28x28, stride 2", (1, 256, 28, 28), (256, 256, 3, 3), f"{same},strides=[2,2]", 196
    )
    yield convolution(
        "Dilated 1-D, 7 taps, 64 at 8,192", (1, 64, 8192), (64, 64, 7), "pads=[9,9],dilations=[3]", 8192
    )
    yield convolution("Transposed 1-D, 16 taps, stride 8", (1, 128, 1024), (128, 64, 16), "strides=[8]", 1024)
    yield convolution(
        "Depthwise 5x5, 240 at 28x28", (1, 240, 28, 28), (240, 1, 5, 5), "pads=[2,2,2,2],group=240", 784
    )
    for length in (128, 1500):
        inputs = ", ".join(f"float[12,{length},64] {name}" for name in "qkv")
        body = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
        yield Case(
            f"Attention, 12 heads of 64, {length:,} positions", inputs, body, None, 2 * 12 * 64 * length**2
        )


class _Peak(CpuKernel):
    """Nothing but multiply-adds on registers."""

    def grid(self) -> Grid:
        return (1,)

    def write(self, frame: Frame) -> None:
        code, place = frame.code, frame.pointers[next(iter(self.results))]
        sums = [code.constant(start, FLOAT, self.cpu.lanes) for start in range(_CHAINS)]
        for _ in code.range(0, _STEPS, carried=sums):
            sums[:] = [fma(each, 0.9999, 0.3) for each in sums]
        place.store(sum(sums[1:], sums[0]))


def peak() -> float:
    """Operations a second."""
    host = resolve_target("host")
    cpu = cpu_for(host.architecture, host.features)
    if cpu is None:
        raise SystemExit("no kernel is written for this CPU")
    lanes, kind = Expr.of(cpu.lanes), f"tensor<{cpu.lanes}xf32>"
    kernel = _Peak(
        cpu=cpu, rows=Expr.of(1), columns=lanes, results={Buffer(FLOAT, lanes, 0, False): number(0)}
    )
    main = f"func.func @main(%x: {kind}) -> {kind} {{\n%y = flow.dispatch @{EXECUTABLE}::@peak(%x) : ({kind}) -> {kind}"
    own = executable({"peak": routine(kernel, [Buffer(FLOAT, lanes, -1, False)], [])})
    text = f"{own}\n{main}\nreturn %y : {kind}}}"
    module = subprocess.run(
        [stock_compiler(), "-", *host.flags], input=text.encode(), capture_output=True, check=True
    )
    code, x = LoneShard(host.driver, module.stdout, [], threads=1), np.zeros(cpu.lanes, np.float32)
    return 2 * cpu.lanes * _CHAINS * _STEPS / min(timeit.repeat(lambda: code.call([x]), number=1, repeat=30))


def main() -> None:
    most = peak()
    print(f"Peak: {most / 1e9:.0f} GFLOP/s\n\n| Kernel | Time | GFLOP/s | Of the peak |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as scratch:
        folder, cases = Path(scratch), list(_cases())
        for place, case in enumerate(cases):
            head = '<ir_version: 10, opset_import: ["" : 18]>'
            model = onnx.parser.parse_model(f"{head} g ({case.inputs}) => (y) {{ {case.body} }}")
            if case.weights is not None:
                model.graph.initializer.append(onnx.numpy_helper.from_array(case.weights, "w"))
            onnx.save(onnx.shape_inference.infer_shapes(model), folder / f"case{place}.onnx")
        jobs = "".join(f"- {{name: case{place}, model: case{place}.onnx}}\n" for place in range(len(cases)))
        (folder / "farm.yaml").write_text(f"jobs:\n{jobs}")
        farm.build(folder / "farm.yaml", output=folder / "out", cache=folder / "cache")
        for place, case in enumerate(cases):
            profile = profile_bundle(
                folder / f"out/case{place}", sample=None, dims={}, target=None, threads=1, calls=15
            )
            seconds = sum(
                each.seconds for each in profile.variants[0].kernels if each.name.startswith(_OWN_WORK)
            )
            speed = 2 * case.products / seconds
            print(
                f"| {case.name} | {seconds * 1e3:.2f} ms | {speed / 1e9:.0f} | {speed / most:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
