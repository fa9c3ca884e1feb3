"""Each family of kernels, on seeded ragged shapes, for each row of the table of CPUs."""

from dataclasses import replace

import numpy as np
import pytest

from tests.harness.emulation import arm_run_module
from tests.harness.stock import RUN_MODULE
from tests.workers.iree_backend.kernels import image_cases
from tests.workers.iree_backend.kernels.cases import FAMILIES as OF_OPS
from tests.workers.iree_backend.kernels.cases import Cases, everything
from tests.workers.iree_backend.kernels.compiled import expected_of, lowered
from workers.check.compare import TOLERANCES, difference
from workers.iree_backend.kernels import cpus

FAMILIES = OF_OPS | image_cases.FAMILIES
LIGHT = {"Add", "Identity", "Mul", "Neg", "Transpose"}
"""All that these graphs may leave to IREE: a change of layout, and arithmetic that follows no kernel."""


def cases_of(family, seed, count):
    cases = Cases(seed)
    for _ in range(count):
        family(cases)
    return cases


def assert_agree(cases, folder, tool=RUN_MODULE, tolerance=None, **how):
    code, expected = lowered(cases.model(), **how), expected_of(cases.model(), cases.feeds)
    assert code.families and code.left_to_iree <= LIGHT, code.left_to_iree
    actual = code.run(folder, cases.feeds, tool)
    for name, label in zip(cases.outputs, cases.labels, strict=True):
        own = TOLERANCES["float16"] if "float16" in label else tolerance
        found = difference(actual[name].view(expected[name].dtype), expected[name], tolerance=own)
        assert found is None, f"{label}: {found}"
    return code


def without_intrinsics(cpu):
    """The same tiles and layouts, in operations that any CPU can run."""
    return replace(cpu, integers=replace(cpu.integers, intrinsic=""), nibbles=None)


@pytest.mark.parametrize("family", FAMILIES)
def test_on_this_cpu(family, tmp_path):
    assert_agree(cases_of(FAMILIES[family], 0, 4 if family in OF_OPS else 2), tmp_path)


def test_bytes_with_zero_points_taken_off_afterwards(tmp_path):
    cpu = without_intrinsics(cpus.CPUS["aarch64"]["dotprod"])
    assert_agree(cases_of(FAMILIES["integers"], 3, 3), tmp_path, cpu=cpu)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_more_shapes_on_this_cpu(family, tmp_path):
    assert_agree(cases_of(FAMILIES[family], 1, 24), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tiles_of_avx512(family, tmp_path):
    cpu = without_intrinsics(cpus.CPUS["x86_64"]["avx512bw avx512vnni"])
    assert_agree(cases_of(FAMILIES[family], 2, 4), tmp_path, cpu=cpu)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["skylake-avx512", "cascadelake", "alderlake", "znver4"])
def test_the_compiler_takes_each_intrinsic(target):
    assert lowered(cases_of(everything, 0, 1).model(), target, precision="bf16").module


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_on_aarch64(family, tmp_path):
    assert_agree(cases_of(FAMILIES[family], 4, 6), tmp_path, arm_run_module("cortex-a53"), target="aarch64")


@pytest.mark.slow
def test_on_aarch64_with_products_of_bytes(tmp_path):
    tool = arm_run_module("neoverse-n1")
    code = assert_agree(cases_of(FAMILIES["integers"], 5, 12), tmp_path, tool, target="neoverse-n1")
    assert "neon.sdot" in code.mlir


@pytest.mark.slow
def test_on_aarch64_with_products_of_bfloat16(tmp_path):
    how = {"target": "neoverse-v1", "precision": "bf16", "tolerance": TOLERANCES["bfloat16"]}
    code = assert_agree(cases_of(FAMILIES["convolution"], 6, 6), tmp_path, arm_run_module("max"), **how)
    assert code.lowered.kernels.narrowing.precision == "bf16"


@pytest.mark.slow
def test_every_choice_that_tuning_has(tmp_path):
    cases = Cases(7)
    for name in ("three_by_three", "convolution", "integers", "product"):
        FAMILIES[name](cases)
    untuned = lowered(cases.model())
    alternatives = untuned.lowered.kernels.tunable
    for choice in sorted({name for names in alternatives.values() for name in names}):
        chosen = {signature: choice for signature, names in alternatives.items() if choice in names}
        assert_agree(cases, tmp_path, choices=chosen)


SIZES = np.array([0, 1e-30, 1e-4, 0.5, 1.5, 2.5, 4.05, 9.3, 20, 80, 88.5, 100, 1e5, 2**24 + 2, 1e30, np.inf])
HARD = np.array([*SIZES, *-SIZES, np.nan], np.float32)


def test_fused_formulas_on_hard_values(tmp_path):
    """A product with 1 gives them to the kernel as they are."""
    cases = Cases(0)
    x = cases.op("MatMul", cases.input((len(HARD), 1), values=HARD[:, None]), np.ones((1, 19), np.float32))
    unary = "Abs Ceil Erf Exp Floor HardSigmoid HardSwish LeakyRelu Reciprocal Relu Round Sigmoid Sqrt Tanh"
    for op in unary.split():
        cases.output(cases.op(op, x))
    for op in ("Add", "Div", "Max", "Min", "Mul", "PRelu", "Sub"):
        cases.output(cases.op(op, x, np.resize(HARD[::-2], 19)))
    for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
        cases.output(cases.op("Where", cases.op(op, x, np.resize(HARD[::2], 19)), 1.0, 2.0))
    cases.output(cases.op("Neg", x), cases.op("Floor", cases.op("Neg", x)))
    cases.output(cases.op("Clip", x, -1.0), cases.op("Where", cases.op("IsNaN", x), 7.0, x))
    assert assert_agree(cases, tmp_path).left_to_iree <= {"Identity"}
