"""Each rewrite computes what its op does, by onnxruntime on both. That IREE takes them is for the sweep."""

import random

import numpy as np
import onnx_ir as ir
import pytest

from farm_runtime.engines.reference import Reference
from passes.folding import fold_shapes
from passes.shapes import ShapeAnalysis, annotate
from tests.harness.building import parse
from workers.iree_backend.stages.rewriting import rewrite

_TYPES = {"f": "float", "e": "float16", "l": "int64", "I": "uint32", "B": "uint8", "b": "int8", "?": "bool"}


def normal(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(np.float32)


def assert_exact(nodes, constants="", *, dynamic=False, opset=23, **feeds):
    """With `dynamic`, the dims of `x` are not stated. Returns the ops that are left."""

    def declared(name, array):
        dims = [f"d{axis}" if dynamic and name == "x" else str(n) for axis, n in enumerate(array.shape)]
        return f"{_TYPES[array.dtype.char]}{'[' + ','.join(dims) + ']' if dims else ''} {name}"

    inputs = ", ".join(declared(*each) for each in feeds.items())
    proto = parse(
        f"g ({inputs}) => (y) {constants and f'<{constants}>'} {{ {nodes} }}", opset, com_microsoft=1
    )
    (expected,) = Reference(proto.SerializeToString()).run(feeds)
    model = ir.serde.deserialize_model(proto)
    fold_shapes(model)
    before = set(model.graph)
    rewrite(model, ShapeAnalysis(model))
    assert set(model.graph) != before
    annotate(model, ShapeAnalysis(model))
    assert all(value.shape is not None for node in model.graph for value in node.outputs)
    (actual,) = Reference(ir.serde.serialize_model(model).SerializeToString()).run(feeds)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    return {node.op_type for node in model.graph}


@pytest.mark.parametrize("seed", range(25))
def test_transposed_convolution(seed):
    draw = random.Random(seed).randint
    count, groups = draw(1, 2), draw(1, 3)
    strides, kernel = ([draw(1, 4) for _ in range(count)] for _ in range(2))
    settings = f"""group = {groups}, strides = {strides}, pads = {[draw(0, 2) for _ in range(2 * count)]},
        output_padding = {[draw(0, stride - 1) for stride in strides]}"""
    feeds = {
        "x": normal(2, groups * 2, *[6] * count),
        "w": normal(groups * 2, 3, *kernel),
        "b": normal(groups * 3),
    }
    assert "ConvTranspose" not in assert_exact(
        f"y = ConvTranspose<{settings}>(x, w, b)", dynamic=seed % 2, **feeds
    )


@pytest.mark.parametrize("coordinates", ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"])
@pytest.mark.parametrize("mode", ["linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_resize(coordinates, mode):
    how = 'mode = "linear"' if mode == "linear" else f'nearest_mode = "{mode}"'
    resize = f'y = Resize<{how}, coordinate_transformation_mode = "{coordinates}">'
    constants = "float[4] scales = {1, 1, 2, 0.6}, int64[4] sizes = {1, 2, 1, 13}"
    for operands in ('(x, "", scales)', '(x, "", "", sizes)'):
        for dynamic in (False, True):
            assert "Resize" not in assert_exact(
                resize + operands, constants, dynamic=dynamic, x=normal(1, 2, 4, 7)
            )


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_that_are_negative_or_follow_from_sizes(mode):
    constants = "int64[4] pads = {2, -1, -1, 3}, int64[1] five = {5}, int64[1] last = {-1}"
    assert_exact(f'y = Pad<mode = "{mode}">(x, pads)', constants, x=normal(4, 6))
    nodes = f"""n = Shape<start = 1>(x)  p = Sub(n, five)  both = Concat<axis = 0>(p, p)
        y = Pad<mode = "{mode}">(x, both, "", last)"""
    for length in (4, 7):
        assert_exact(nodes, constants, dynamic=True, x=normal(2, length))


@pytest.mark.parametrize("kind", ["L1", "L2", "LogSumExp", "Max", "Mean", "Prod", "Sum", "SumSquare"])
def test_axes_given_at_run_time(kind):
    for axes, keep in (([0, -1], 1), ([1], 0), ([-3], 0)):
        assert_exact(f"y = Reduce{kind}<keepdims = {keep}>(x, a)", x=normal(2, 3, 4) * 40, a=np.array(axes))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.Gelu(x)",
        "y = com.microsoft.BiasGelu(x, v)",
        "y = com.microsoft.FastGelu(x, v)",
        "y = com.microsoft.QuickGelu<alpha = 1.5>(x)",
        "y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, x)",
        "y = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, x, v, v, v)",
        'n, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization(x, x, v, v)  y = Mul(n, s)',
        "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, v)",
        "y = RMSNormalization<axis = 1>(x, v)",
        "y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)",
        'y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [2]>(x)',
        'y = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3], strides = [2]>(x)',
        "r = Relu(x)  y = LpNormalization<axis = 0>(r)",
        "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
        "none = Sub(x, x)  q, y, z = DynamicQuantizeLinear(none)",
        "y = MatMul(x, v)",
        "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(v, t)",
        "y = Hardmax<axis = 1>(x)",
        "k = Constant<value_int = -1>()  y = Trilu(x, k)",
        "y = Trilu<upper = 0>(x)",
    ],
)
def test_an_op_as_others(nodes):
    assert_exact(nodes, x=normal(2, 3, 4), v=normal(4))


def test_float16_is_rounded_only_at_the_end():
    nodes = "square = Mul(x, x)  flat = Flatten(square)  y = Sqrt(flat)"
    assert "Cast" in assert_exact(nodes, x=np.array([[3, 100]], np.float16))


def test_a_long_product_whose_batch_is_stretched_still_sums_in_float64():
    text = "g (float[1, 2, 40000] x, float[n, 40000, 2] w) => (y) { y = MatMul(x, w) }"
    model = ir.serde.deserialize_model(parse(text, 21))
    rewrite(model, ShapeAnalysis(model), has_doubles=True)
    (product,) = (node for node in model.graph if node.op_type == "MatMul")
    assert ShapeAnalysis(model).dtype(product.outputs[0]) == ir.DataType.DOUBLE
    assert "Expand" in {node.op_type for node in model.graph}
