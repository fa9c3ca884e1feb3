"""`precision=int8`: the kernels on each CPU, however the weights are written, and the check that judges them."""

from dataclasses import replace

import numpy as np
import pytest

from farm_runtime.bundle.narrowing import NarrowMatrix
from farm_runtime.engines.iree_module import LoneShard
from tests.harness.emulation import arm_run_module, x86_run_module
from tests.harness.stock import RUN_MODULE
from tests.workers.check.impostors import outcome
from tests.workers.iree_backend.kernels.cases import Cases
from tests.workers.iree_backend.kernels.compiled import expected_of, lowered
from workers.check.checker import Checker
from workers.check.compare import difference, relative_error
from workers.check.reference.following import Follower, narrowed
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.iree_backend.kernels import cpus
from workers.iree_backend.kernels.families import rotation
from workers.messages.requests import Limits

MICROSOFT = {"domain": "com.microsoft"}


def matrix(cases, *shape, dtype=np.float32):
    return cases.weight(cases.array(shape) / shape[0] ** 0.5, dtype)


def every_form():
    cases = Cases(0)
    op, x = cases.op, cases.input((2, 5, 48), dynamic={0: "batch", 1: "length"})
    rows, flipped = cases.input((7, 48)), cases.input((48, 3))
    parts = op("Split", op("Transpose", matrix(cases, 40, 48)), [16, 24], axis=1, results=2)
    half = op("Cast", op("Transpose", matrix(cases, 20, 48, dtype=np.float16)), to=1)
    cases.output(
        *(op("MatMul", x, weights) for weights in (matrix(cases, 1, 48, 9), half, *parts)),
        op("MatMul", x, op("Slice", matrix(cases, 48, 30), [11], [25], [1])),
        op("Gemm", rows, matrix(cases, 33, 48), matrix(cases, 33), transB=1, alpha=0.5, beta=2.0),
        op("Gemm", flipped, matrix(cases, 48, 8), transA=1),
        op("FusedMatMul", x, matrix(cases, 17, 48), transB=1, alpha=2.0, **MICROSOFT),
        op("Attention", x, matrix(cases, 48, 96), matrix(cases, 96), num_heads=2, **MICROSOFT),
    )
    return cases


def ragged(*depths):
    cases = Cases(1)
    for depth in depths:
        x = cases.input((cases.size(1, 30), depth), dynamic=cases.dynamic(0))
        cases.output(cases.op("MatMul", x, matrix(cases, depth, cases.size(8, 100))))
    return cases


def assert_right(cases, folder, tool=RUN_MODULE, **how):
    """As sharp as float32 beside the plain arithmetic, and near the model's own answers."""
    code = lowered(cases.model(), precision="int8", **how)
    use, narrowing = code.use, code.lowered.kernels.narrowing
    results = list(code.run(folder, cases.feeds, tool).values())
    count, exact = len(use.outputs), expected_of(cases.model(), cases.feeds)
    results[count:] = [
        got.view(each.dtype) for got, each in zip(results[count:], narrowing.witnesses, strict=True)
    ]
    inputs, weights = (
        [cases.feeds[v.name] for v in use.inputs],
        [v.const_value.numpy() for v in use.parameters],
    )
    for each in Follower(use.shard.graph, {}, narrowing, 1).compared(inputs, weights, results)[1]:
        assert difference(each.actual, each.expected) is None, each.name
    named = {value.name: got for value, got in zip(use.outputs, results, strict=False)}
    return code, named, [relative_error(named[name], exact[name]) for name in cases.outputs]


def test_weights_however_they_are_written(tmp_path):
    code, _, errors = assert_right(every_form(), tmp_path)
    assert all(2e-3 < error < 5e-2 for error in errors), errors
    assert code.families.count("rotation") == 3, "products of one input share its rounding"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "tool"),
    [
        ("host", lambda: RUN_MODULE),
        ("x86-64-v3", lambda: x86_run_module("Haswell")),
        ("aarch64", lambda: arm_run_module("cortex-a53")),
        ("neoverse-n1", lambda: arm_run_module("neoverse-n1")),
    ],
)
def test_any_depth_on_each_cpu(target, tool, tmp_path):
    """The longest row does not fit the stack, and is rotated twice."""
    *_, errors = assert_right(ragged(16, 23, 100, 511, 768, 18500), tmp_path, tool(), target=target)
    assert all(2e-3 < error < 2e-2 for error in errors), errors


@pytest.mark.slow
def test_the_tiles_of_avx512_with_vnni(tmp_path):
    cpu = cpus.CPUS["x86_64"]["avx512bw avx512vnni"]
    assert_right(ragged(23, 384), tmp_path, cpu=replace(cpu, integers=replace(cpu.integers, intrinsic="")))


def test_a_row_that_is_not_finite_spoils_only_itself_and_zeros_stay(tmp_path):
    cases, rows = Cases(0), np.ones((7, 37)) * [[1], [0], [1e-25], [1e30], [1], [1], [1]]
    rows[4, 36], rows[5, 0], rows[6, 20] = np.nan, np.inf, -np.inf
    cases.output(cases.op("MatMul", cases.input(rows.shape, values=rows), matrix(cases, 37, 11)))
    (y,) = assert_right(cases, tmp_path)[1].values()
    assert np.isnan(y[4:]).all() and not y[1].any()
    np.testing.assert_allclose(y[2:4] / [[1e-25], [1e30]], [y[0], y[0]], rtol=1e-4)


def test_weights_that_are_also_read_as_floats_and_small_products_stay_exact():
    cases = Cases(0)
    op, x = cases.op, cases.input((4, 32))
    shared, square = op("Transpose", matrix(cases, 16, 32)), op("Transpose", matrix(cases, 32, 32))
    cases.output(op("MatMul", x, shared), op("Neg", shared), op("MatMul", x, matrix(cases, 32, 2)))
    cases.output(op("MatMul", x, square), op("Gemm", x, square, transB=1))
    cases.output(op("MatMul", x, op("Slice", matrix(cases, 40, 16), [0], [32], [0])))
    with pytest.raises(NotImplementedError, match="none of its products can be in int8"):
        lowered(cases.model(), precision="int8")


def chain():
    """Deep enough for one flipped rounding to change all that follow."""
    cases = Cases(0)
    x = cases.input((9, 64), dynamic={0: "rows"})
    for _ in range(4):
        x = cases.op("Add", x, cases.op("Tanh", cases.op("MatMul", x, matrix(cases, 64, 64))))
    cases.output(x)
    return lowered(cases.model(), precision="int8")


def verdict(code, spoil=lambda _matrix, _data: None):
    """`spoil` changes the first product's weights behind the check's back, as a wrong kernel would read them."""
    shard, narrowing, module = code.use.shard, code.lowered.kernels.narrowing, code.module

    def load(weights):
        taken = narrowed(weights, narrowing)
        spoil(NarrowMatrix(weights[0].shape, -2), taken[0])
        return LoneShard("local-task", module, taken, 1)

    return Checker(shard, *open_shard(shard), load, 1, narrowing=narrowing).verdict(Sandbox(Limits()))


def test_the_check_sees_faults_far_below_the_error_of_rounding():
    def one_scale(matrix, data):
        data.view(np.float32)[matrix.scales_at + 5] *= 1.002

    def one_factor(matrix, data):
        data.view(np.float32)[matrix.factors_at + 5] *= 1.01

    def one_bit(_matrix, data):
        data[100] ^= 1

    passed = verdict(code := chain())
    assert outcome(passed) == "passed" and passed.handles_empty and 5e-3 < passed.narrowing_error < 3e-2
    assert [outcome(verdict(code, spoil)) for spoil in (one_scale, one_factor, one_bit)] == ["mismatch"] * 3


def test_the_check_does_not_follow_a_kernel_that_rounds_wrongly(monkeypatch):
    fma = rotation.fma

    def leaning(x, factor, term):
        is_rounding = isinstance(term, float)
        return fma(x, factor, 0.05) + term if is_rounding else fma(x, factor, term)

    monkeypatch.setattr(rotation, "fma", leaning)
    assert "the rounded input of n0 has" in verdict(chain()).failure.message
