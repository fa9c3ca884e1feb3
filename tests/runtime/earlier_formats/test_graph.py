"""The arithmetic of the index guards that formats 1 and 2 store, against onnxruntime."""

import numpy as np
import onnx
import pytest

from farm_runtime import InputError, load
from farm_runtime.earlier_formats.graph import Graph, UnknownOpError
from farm_runtime.earlier_formats.ops import OPS
from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from tests.harness.building import parse
from tests.releases.stored import RELEASED

RANDOM = np.random.default_rng(0)
GIVEN = {
    "a": RANDOM.integers(-9, 9, (3, 4)),
    "b": RANDOM.choice([-4, -3, 2, 5], (3, 4)),
    "i": RANDOM.integers(-3, 3, (3, 2)),
    "f": np.array([[-2.5, -0.4, 0.5, 1.5], [2.5, 3.7, 100.1, 7]], np.float32),
    "m": RANDOM.random((3, 4)) > 0.5,
    "u": RANDOM.integers(0, 7, (4, 4), np.uint8),
    "w": RANDOM.integers(-9, 9, (3, 4), np.int32),
    "image": np.arange(32, dtype=np.uint8).reshape(1, 4, 2, 4),
}
CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64 five = {5}, int64 back = {-2}, int64[1] first = {0},
    int64[1] last = {-1}, int64[1] two = {2}, int64[1] far = {-99}, int64[2] flat = {0, -1}, int64[2] parts = {1, 3},
    int64[3] big = {2, 1, 4}, int64[4] pads = {1, -1, 0, 2}, int64[4] lengths = {1, 3, 2, 0}, float tenth = {0.25},
    float three = {3}, int64[2,2] spots = {0, 1, -1, 3}, int64[3,1] each = {3, 0, -2}, uint8 point = {3},
    bool[3] rows = {1, 0, 1}, int64[3,2] apart = {0, 1, -1, 2, 3, 0}"""
NODES = """
    Abs(a); Neg(a); Sign(a); Relu(w); BitwiseNot(a); Not(m); Ceil(f); Floor(f); Round(f); Log(three); Identity(a)
    Add(a, b); Sub(a, b); Mul(a, b); Div(a, b); Div(f, three); Mod(a, b); Mod<fmod = 1>(a, b); Mod<fmod = 1>(f, three)
    Pow(a, five); Pow(b, last); And(m, m); Or(m, m); Xor(m, m); BitwiseAnd(a, b); BitwiseOr(a, b); BitwiseXor(a, b)
    BitShift<direction = "LEFT">(u, u); BitShift<direction = "RIGHT">(u, point); Sum(f, f, three); Erf(tenth)
    Equal(a, b); Greater(a, b); GreaterOrEqual(a, b); Less(a, b); LessOrEqual(a, b); Where(m, a, five); PRelu(f, three)
    Max(a, b, one); Min(a, b, one); Clip(a, back, five); Clip(a, "", one); Shrink<lambd = 2.0, bias = 1.0>(w)
    Cast<to = 7>(f); Cast<to = 9>(a); Cast<to = 6>(m); Cast<to = 10>(a); Cast<to = 2>(a); CastLike(f, a)
    Constant<value_ints = [1, -2]>(); Constant<value_float = 0.0>(); Constant<value = int32[2] {-1, 2}>()
    ConstantOfShape(big); ConstantOfShape<value = int64[1] {7}>(parts); EyeLike<k = 1>(a)
    Range(five, back, back); Range(five, one, one); Range(tenth, three, tenth); Shape<start = -1>(a); Size(a)
    Reshape(image, flat); Flatten<axis = -1>(image); Squeeze(image); Squeeze(each, last); Unsqueeze(a, parts)
    Transpose(a); Transpose<perm = [0, 2, 3, 1]>(image); Expand(each, big); Tile(a, parts); Concat<axis = -1>(a, i)
    2 Split<axis = 1>(a, parts); 2 Split<num_outputs = 2>(a); Pad(a, pads, five); Pad<mode = "edge">(w, parts, "", last)
    Trilu(a, one); Trilu<upper = 0>(a); DepthToSpace<blocksize = 2>(image); SpaceToDepth<blocksize = 2>(image)
    DepthToSpace<blocksize = 2, mode = "CRD">(image); CumSum(w, one); CumSum<exclusive = 1, reverse = 1>(a, back)
    ArgMax<axis = 1>(w); ArgMin<keepdims = 0, select_last_index = 1>(u); ReduceSum(w, last); ReduceProd(b, first)
    ReduceSum<noop_with_empty_axes = 1>(a); ReduceMean<keepdims = 0>(w, last); ReduceMax(a); ReduceMin(a, last)
    ReduceL1(w); ReduceL2(w, last); ReduceSumSquare(w); ReduceLogSum(three); MatMul(spots, spots)
    Gemm<transB = 1>(f, f); MatMulInteger(u, u, point, point); Einsum<equation = "ij,kj->ik">(a, b)
    Slice(a, first, last); Slice(a, last, far, last, last); Slice(a, far, far, last, last)
    Slice(a, far, two, first, two); Gather(a, i); Gather<axis = -1>(a, one); GatherElements<axis = 1>(a, i)
    GatherND(a, spots)
    GatherND<batch_dims = 1>(a, each); ScatterElements<axis = 1>(a, apart, i); ScatterND(a, spots, parts)
    ScatterElements<reduction = "add">(a, i, i); Compress<axis = 0>(w, rows); NonZero(m); 2 TopK(a, two)
    2 TopK<largest = 0, axis = 0>(b, two); 4 Unique<sorted = 0>(b); 4 Unique<axis = 1>(b)
    OneHot<axis = 1>(i, five, parts); ReverseSequence(a, lengths)
"""
CASES = [case.strip() for line in NODES.splitlines() for case in line.split(";") if case.strip()]


def model_of(case):
    count, node = (int(case[0]), case[2:]) if case[0].isdigit() else (1, case)
    results = ", ".join(f"y{n}" for n in range(count))
    model = parse(f"g () => ({results}) <{CONSTANTS}> {{ {results} = {node} }}", opset=19)
    for name, array in GIVEN.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    return model.SerializeToString()


@pytest.mark.parametrize("case", CASES)
def test_each_op_gives_what_onnxruntime_gives(case):
    model = model_of(case)
    for actual, expected in zip(
        Graph(model).run(list(GIVEN.values())), Reference(model).run(GIVEN), strict=True
    ):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_every_op_of_opset_19_has_a_case():
    tried = {case.lstrip("0123456789 ").partition("(")[0].partition("<")[0] for case in CASES}
    assert {op for op in OPS if onnx.defs.has(op, 19, "")} == tried


@pytest.mark.parametrize(
    "case",
    ["Gather(a, five)", "Gather(a, far)", "GatherElements(a, apart)", "GatherND(i, spots)", "Div(a, a)",
     "ScatterND(i, spots, parts)", "Reshape(a, parts)", "2 TopK(each, two)"],
)  # fmt: skip
def test_what_onnxruntime_refuses_is_refused(case):
    given, model = GIVEN | {"a": GIVEN["a"] * GIVEN["m"]}, model_of(case)
    with pytest.raises(OnnxRuntimeError):
        Reference(model).run(given)
    with pytest.raises(InputError, match="node cannot take these inputs"):
        Graph(model).run(list(given.values()))


@pytest.mark.parametrize(
    "case", ["MaxPool<kernel_shape = [2, 2]>(image)", "Cast<to = 17>(f)", "Neg<new = 1>(a)"]
)
def test_nothing_is_guessed(case):
    with pytest.raises(UnknownOpError):
        Graph(model_of(case))


def test_a_guard_with_an_unknown_op_is_worked_out_by_onnxruntime(monkeypatch):
    monkeypatch.setattr("farm_runtime.earlier_formats.graph.OPS", {})
    session = load(RELEASED / "build/lookup")
    assert session.run(None, {"ids": np.full((1, 4), 17)})[0].shape[:2] == (1, 4)
    with pytest.raises(InputError, match='node "words" the index 20'):
        session.run(None, {"ids": np.full((1, 4), 18)})
