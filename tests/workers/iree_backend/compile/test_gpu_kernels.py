"""The kernels that IREE gets wrong for a GPU. Those for Vulkan are run on Mesa's software driver."""

import numpy as np
import pytest

from farm.targets import resolve_target
from tests.harness.emulation import software_vulkan
from tests.sweep.case import Case
from tests.sweep.sweeping import sweep
from workers.iree_backend.compile import gpu_kernels
from workers.iree_backend.compile.probe import compile_program

RANDOM = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def convolution(attributes, x, w, **more):
    return Case(f"y = Conv<{attributes}>(x, w)", {"x": floats(*x)}, {"w": floats(*w)}, cancels=True, **more)


RACES = [
    convolution("group = 8, pads = [1, 1, 1, 1]", (2, 8, 6, 6), (8, 1, 3, 3)),
    convolution(
        "group = 8, strides = [2, 2]", (2, 8, 11, 13), (8, 1, 3, 3), dynamic=True, opens_others=False
    ),
    convolution("group = 8", (2, 8, 20), (8, 1, 4)),
    Case("y = Softmax<axis = 1>(x)", {"x": floats(3, 70, 50)}),
    Case("y = Softmax<axis = 0>(x)", {"x": floats(30, 7, 50)}),
    Case(
        "y = MatMulInteger(x, w, zero)",
        {"x": RANDOM.integers(0, 256, (14, 40), np.uint8), "zero": np.uint8(7)},
        {"w": RANDOM.integers(0, 256, (40, 21), np.uint8)},
    ),
]
NARROW = {
    "float16": [
        Case("y = Cast<to = 1>(x)", {"x": floats(64, dtype=np.float16)}),
        Case("y = Transpose(x)", {"x": floats(3, 5, dtype=np.float16)}),
        Case("y = Relu(x)", {"x": floats(16, dtype=np.float16)}),
    ],
    "whole words": [
        Case("y = Where(keep, x, z)", {"keep": np.ones(15, bool), "x": floats(15), "z": floats(15)}),
        Case("y = Less(x, z)", {"x": floats(15), "z": floats(15) + 9}),
        Case("y = Not(x)", {"x": np.zeros(7, bool)}, dynamic=True),
        Case("y = Transpose(x)", {"x": np.arange(15, dtype=np.int16).reshape(3, 5)}),
    ],
    "arithmetic on 8-bit": [
        Case("p = Mul(x, x)  y = Less(p, x)", {"x": np.arange(8, 24, dtype=np.int8)}),
    ],
}
IN_WHOLE_WORDS = Case("y = Where(keep, x, z)", {"keep": floats(3, 4) > 0, "x": floats(4), "z": floats(4)})


@pytest.fixture
def outcomes(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_DRIVER_FILES", software_vulkan()["VK_DRIVER_FILES"])
    return lambda cases, target: list(sweep(cases, tmp_path, target=target))


@pytest.mark.slow
def test_vulkan_s_code_is_right(outcomes):
    cases = [*RACES, *(case for kind in NARROW.values() for case in kind)]
    found = outcomes(cases, "vulkan")
    assert [(str(each.case), each.detail) for each in found if each.status != "right"] == []


@pytest.mark.slow
@pytest.mark.parametrize("reason", NARROW)
def test_a_target_without_narrow_types_refuses_what_it_would_get_wrong(outcomes, reason):
    for case in NARROW[reason]:
        (outcome,) = outcomes([case], "vulkan-baseline")
        assert outcome.status == "rejected" and reason in outcome.detail, outcome


@pytest.mark.slow
def test_it_keeps_bools_that_fill_whole_words(outcomes):
    assert [each.status for each in outcomes([IN_WHOLE_WORDS], "vulkan-baseline")] == ["right"]


def test_an_op_that_reads_a_reduction_runs_along_the_same_leading_loops():
    """A driver that runs a workgroup's threads in step hides this race, so here the loops themselves are read."""
    program = """
    #all = affine_map<(a, b, c) -> (a, b, c)>
    #kept = affine_map<(a, b, c) -> (a, c)>
    !x = tensor<3x7x5xf32>
    func.func @main(%x: !x, %start: tensor<3x5xf32>) -> !x {
      %sums = linalg.generic {indexing_maps = [#all, #kept], iterator_types = ["parallel", "reduction", "parallel"]}
          ins(%x : !x) outs(%start : tensor<3x5xf32>) {
        ^body(%each: f32, %sum: f32): %more = arith.addf %each, %sum : f32  linalg.yield %more : f32
      } -> tensor<3x5xf32>
      %empty = tensor.empty() : !x
      %y = linalg.generic {indexing_maps = [#all, #kept, #all], iterator_types = ["parallel", "parallel", "parallel"]}
          ins(%x, %sums : !x, tensor<3x5xf32>) outs(%empty : !x) {
        ^body(%each: f32, %sum: f32, %old: f32): %share = arith.divf %each, %sum : f32  linalg.yield %share : f32
      } -> !x
      return %y : !x
    }"""
    paused, apart = (
        compile_program(program, [*resolve_target("vulkan").flags, gpu_kernels.PAUSING]),
        "-> (d0, d2)>",
    )
    mended = gpu_kernels.mended(paused)
    assert apart in paused.decode() and apart not in mended and "workgroup_size = [1, 1, 1]" not in mended


@pytest.mark.parametrize("target", ["cuda-sm_80", "hip-gfx942"])
def test_a_running_sum_that_every_thread_would_repeat_gets_one_thread(target):
    program = """
    func.func @main(%x: tensor<100x60xf32>) -> tensor<100x60xf32> {
      %zero = arith.constant 0.0 : f32
      %all = tensor.empty() : tensor<100x60xf32>
      %each = tensor.empty() : tensor<100xf32>
      %sums = linalg.fill ins(%zero : f32) outs(%all : tensor<100x60xf32>) -> tensor<100x60xf32>
      %last = linalg.fill ins(%zero : f32) outs(%each : tensor<100xf32>) -> tensor<100xf32>
      %y:2 = iree_linalg_ext.scan dimension(1) inclusive(true)
          ins(%x : tensor<100x60xf32>) outs(%sums, %last : tensor<100x60xf32>, tensor<100xf32>) {
        ^body(%a: f32, %b: f32): %sum = arith.addf %a, %b : f32  iree_linalg_ext.yield %sum : f32
      } -> tensor<100x60xf32>, tensor<100xf32>
      return %y#0 : tensor<100x60xf32>
    }"""
    flags, alone = resolve_target(target).flags, "workgroup_size = [1, 1, 1]"
    paused = compile_program(program, [*flags, gpu_kernels.PAUSING])
    mended = gpu_kernels.mended(paused)
    assert alone not in paused.decode() and alone in mended
    assert compile_program(mended, [*flags, gpu_kernels.RESUMING])
