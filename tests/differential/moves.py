"""The ways to grow a graph by an op, or by a few that belong together. Each returns its result."""

import numpy as np

from tests.differential import values
from tests.differential.draft import onnx_type, require

_ON_FLOATS = (
    *(
        "Neg",
        "Abs",
        "Relu",
        "Sigmoid",
        "Tanh",
        "Exp",
        "Log",
        "Sqrt",
        "Reciprocal",
        "Floor",
        "Ceil",
        "Round",
        "Sign",
    ),
    *(
        "Sin",
        "Cos",
        "Erf",
        "Softplus",
        "Softsign",
        "HardSigmoid",
        "HardSwish",
        "Gelu",
        "Mish",
        "Atan",
        "Asinh",
    ),
    *("Sinh", "Cosh", "Selu", "IsNaN", "IsInf", "Identity"),
)
_ON_INTEGERS = ("Neg", "Neg", "Abs", "Sign", "Relu", "BitwiseNot")
_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
_REDUCTIONS = ("Sum", "Sum", "Mean", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
_FAR = np.iinfo(np.int64).max


def any_type(d):
    return d.choose(
        *[np.float32] * 8, np.int64, np.int64, np.int32, np.bool_, *values.FLOATS, *values.INTEGERS
    )


def new_input(d):
    rank = d.choose(0, 1, 1, 2, 2, 2, 3, 3, 4)
    dims = [d.choose(1, 2, 3, 4, 5, 8) for _ in range(rank)]
    for name in d.choose((), (), ("n",), ("m",), ("n", "m")) if rank else ():
        dims[d.below(rank)] = name
    return d.input(any_type(d), dims)


def axis_of(d, x):
    return d.below(x.rank, -x.rank)


def partner(d, x):
    """Something of the same type that broadcasts against `x`, or `x` itself."""
    alike = [each for each in d.pool if each.dtype == x.dtype and each is not x and _broadcast(each, x)]
    if alike and d.chance(0.6):
        return d.choose(*alike)
    if d.chance(0.15):
        return x
    shape = [dim if dim and d.chance(0.7) else 1 for dim in x.dims[d.below(x.rank + 1) :]]
    style = values.draw_style(d.rng, x.dtype)
    if d.chance(0.3):
        columns = list(zip(*x.shapes, strict=True))
        names = {tuple(sizes[name] for sizes in d.sizes): name for name in d.sizes[0]}
        dims = [names.get(column, dim or 1) for column, dim in zip(columns, x.dims, strict=True)]
        return d.input(x.dtype, dims, style)
    return d.weights(x.dtype, shape, style)


def _broadcast(a, b):
    pairs = (zip(s[::-1], t[::-1], strict=False) for s, t in zip(a.shapes, b.shapes, strict=True))
    return all(m == n or 1 in (m, n) for pair in pairs for m, n in pair)


def unary(d):
    x = d.pick()
    return d.op(d.choose(*{"f": _ON_FLOATS, "b": ("Not",)}.get(x.dtype.kind, _ON_INTEGERS)), x)


def activation(d):
    x = d.pick("fiu")
    if x.dtype.kind != "f" or d.chance(0.4):
        low, high = np.sort(values.draw(d.rng, x.dtype, 2))
        return d.op("Clip", x, **d.choose({"min": low}, {"max": high}, {"min": low, "max": high}))
    return d.op(d.choose("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), x, alpha=d.choose(0.25, 1.0, 2.0))


def binary(d):
    x = d.pick()
    ops = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Mod"]
    ops += {
        "f": ["Add", "Mul", "Sum", "Mean"],
        "i": ["BitwiseAnd", "BitwiseXor"],
        "u": ["BitwiseOr", "BitShift"],
    }.get(x.dtype.kind, [])
    op = d.choose(*(("And", "Or", "Xor") if x.dtype.kind == "b" else ops))
    settings = {
        "Mod": {"fmod": int(x.dtype.kind == "f" or d.chance(0.5))},
        "BitShift": {"direction": d.choose("LEFT", "RIGHT")},
    }
    other = partner(d, x)
    return d.op(op, *d.choose((x, other), (x, other), (other, x)), **settings.get(op, {}))


def power(d):
    x = d.pick("f")
    return d.op("Pow", x, d.constant(d.choose(2, 3, 0.5, -1, 1.5, 0), x.dtype))


def compare(d):
    x = d.pick("fiu")
    return d.op(d.choose(*_COMPARISONS), x, x if d.chance(0.15) else partner(d, x))


def where(d):
    x = d.pick("fiu")
    condition = d.choose(lambda: d.pick("b"), lambda: compare(d), lambda: d.op("Equal", x, x))()
    other = partner(d, x)
    return d.op("Where", condition, *d.choose((x, other), (other, x)))


def cast(d):
    return d.op("Cast", d.pick(), to=onnx_type(any_type(d)))


def reduce(d):
    x = d.pick("fiu", range(1, 6))
    axes = sorted(
        {axis % x.rank - d.choose(0, x.rank): 0 for axis in {axis_of(d, x) % x.rank for _ in range(2)}}
    )
    return d.op(
        f"Reduce{d.choose(*_REDUCTIONS)}",
        x,
        keepdims=d.below(2),
        **d.choose({}, {"axes": axes}, {"axes": axes[:1]}),
    )


def long_reduction(d):
    x = d.input(np.float32, [d.choose(50_000, 1 << 18)], "offset")
    return d.op(d.choose("ReduceMean", "ReduceSum", "ReduceL2"), x, keepdims=d.below(2))


def along_an_axis(d):
    x = d.pick("fi", range(1, 6))
    axis = axis_of(d, x)
    return d.choose(
        lambda: d.op(d.choose("Softmax", "Softmax", "LogSoftmax", "Hardmax"), x, axis=axis),
        lambda: d.op(d.choose("ArgMax", "ArgMin"), x, axis=axis, keepdims=d.below(2)),
        lambda: d.op("ArgMax", x, axis=axis, select_last_index=1),
        lambda: d.op("CumSum", x, axis=np.int64(axis), exclusive=d.below(2), reverse=d.below(2)),
        lambda: d.choose(*d.op("TopK", x, outputs=2, axis=axis, k=[d.below(3, 1)] if d.opset > 9 else 1)),
    )()


def normalise(d):
    x = d.pick("f", range(2, 6))
    op = d.choose("LayerNormalization", "InstanceNormalization", "BatchNormalization")
    width = x.dims[-1 if op == "LayerNormalization" else 1]
    require(width)
    operands = [d.weights(x.dtype, [width]) for _ in range(3 if op == "BatchNormalization" else 2)]
    if op == "BatchNormalization":
        operands.append(d.constant(d.rng.uniform(0.1, 4, width), x.dtype))
    return d.op(op, x, *operands)


def product(d):
    x = d.pick("fi", range(1, 5))
    if x.rank > 1 and (x.dims[-1] is None or d.chance(0.2)):
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return d.op("MatMul", x, d.op("Transpose", x, perm=order))
    require(x.dims[-1])
    columns = d.choose(1, 3, 8, 17)
    if x.rank == 2 and d.chance(0.5):
        weights, bias = d.weights(x.dtype, [columns, x.dims[-1]]), d.weights(x.dtype, [columns])
        return d.op("Gemm", x, weights, bias, transB=1, alpha=d.choose(1.0, 0.5), beta=d.choose(1.0, -2.0))
    weights = d.weights(x.dtype, [x.dims[-1], columns])
    return (
        d.op("Einsum", x, weights, equation="...i,ij->...j") if d.chance(0.2) else d.op("MatMul", x, weights)
    )


def image(d, dtype=np.float32):
    fitting = [each for each in d.pool if each.rank in (3, 4) and each.dtype == dtype and each.dims[1]]
    if fitting and d.chance(0.7):
        return fitting[-1]
    space = d.choose([8, 8], [5, 7], [9], ["m"], [6, "m"])
    return d.input(
        dtype,
        [d.choose(1, 1, 2, "n"), d.choose(1, 2, 4), *space],
        "usual" if dtype == np.float32 else "spread",
    )


def window(d, x, *, dilated=True):
    rank = x.rank - 2
    kernel = [d.below(4, 1) for _ in range(rank)]
    settings = {"kernel_shape": kernel, "strides": [d.choose(1, 1, 2, 3) for _ in range(rank)]}
    if d.chance(0.2):
        return settings | {"auto_pad": d.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilated and d.chance(0.2):
        settings["dilations"] = [d.below(3, 1) for _ in range(rank)]
    return settings | {"pads": [d.below(size) for size in kernel * 2]}


def convolve(d):
    x = image(d)
    settings, channels = window(d, x), x.dims[1]
    group = d.choose(1, 1, channels)
    if d.chance(0.2):
        return d.op(
            "ConvTranspose", x, d.weights(x.dtype, [channels, 2, *settings["kernel_shape"]]), **settings
        )
    maps = group * d.below(4, 1)
    weights = d.weights(x.dtype, [maps, channels // group, *settings["kernel_shape"]])
    return d.op("Conv", x, weights, *d.choose([], [d.weights(x.dtype, [maps])]), group=group, **settings)


def pool(d, x=None):
    x = x or image(d)
    op = d.choose("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if op.startswith("Global"):
        return d.op(op, x)
    settings = window(d, x, dilated=op == "MaxPool") | d.choose({}, {"ceil_mode": 1})
    result = d.op(op, x, **settings, **({"count_include_pad": d.below(2)} if op == "AveragePool" else {}))
    # What a window that holds only padding gives is open.
    require(all(np.all(np.abs(run[0]) < 1e38) for run in result.runs))
    return result


def resize(d):
    x = image(d)
    settings = {"mode": d.choose("nearest", "nearest", "linear")}
    scales = np.array([1, 1, *(d.choose(2, 2, 3, 0.5, 1.5, 0.7, 0.3) for _ in x.dims[2:])], np.float32)
    if d.opset < 11:
        return d.op("Upsample" if d.opset < 10 else "Resize", x, scales=scales, **settings)
    settings["coordinate_transformation_mode"] = d.choose(
        "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    )
    settings["nearest_mode"] = d.choose("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    unused = d.constant([], np.float32) if d.opset < 13 else None
    is_exact = settings["mode"] == "nearest"
    if d.chance(0.5):
        return d.op("Resize", x, unused, d.constant(scales), is_exact=is_exact, **settings)
    leading = d.op("Slice", d.op("Shape", x), starts=[0], ends=[x.rank - 1])
    last = d.op("Shape", d.input(np.float32, ["n"])) if d.chance(0.5) else d.constant([d.below(12, 1)])
    return d.op(
        "Resize", x, unused, unused, d.op("Concat", leading, last, axis=0), is_exact=is_exact, **settings
    )


def rearrange(d):
    x = d.pick()
    return d.choose(
        lambda: d.op("Transpose", x, perm=d.rng.permutation(x.rank)),
        lambda: d.op("Reshape", x, shape=d.choose([-1], [0, -1], [-1, 2], [1, -1, 1], [0, 0, -1], [2, -1])),
        lambda: d.op("Flatten", x, axis=d.below(x.rank + 1)),
        lambda: d.op("Unsqueeze", x, axes=[d.below(x.rank + 1, -x.rank - 1)]),
        lambda: d.op("Squeeze", x, **d.choose({}, {"axes": [axis_of(d, x)]})),
        lambda: d.op(
            "Expand", x, shape=[d.choose(1, 2), *(d.choose(1, 3) if dim == 1 else 1 for dim in x.dims)]
        ),
        lambda: d.op("Tile", x, repeats=np.array([d.choose(1, 1, 2) for _ in x.dims], np.int64)),
        lambda: d.op("Trilu", x, upper=d.below(2), k=np.int64(d.below(3, -2))),
        lambda: d.op("Concat", x, d.choose(x, partner(d, x)), axis=axis_of(d, x)),
        lambda: d.op(d.choose("DepthToSpace", "SpaceToDepth"), x, blocksize=2),
    )()


def cut(d):
    x = d.pick(ranks=range(1, 6))
    axis = axis_of(d, x)
    if d.chance(0.25):
        sizes = (
            {"split": [1, x.dims[axis] - 1]} if x.dims[axis] else {"num_outputs": 2} if d.opset >= 18 else {}
        )
        return d.choose(*d.op("Split", x, outputs=2, axis=axis, **sizes))
    step = d.choose(1, 1, 2, -1, -2) if d.opset > 9 else 1
    start, end = d.choose(0, 1, -2, -100), d.choose(-1, 3, 100, _FAR)
    if step < 0:
        start, end = d.choose(-1, 2, _FAR), d.choose(0, -3, -_FAR)
    return d.op(
        "Slice", x, starts=[start], ends=[end], axes=[axis], **({"steps": [step]} if step != 1 else {})
    )


def pad(d):
    x = d.pick("fi", range(1, 5))
    pads = [d.choose(0, 0, 1, 2) for _ in range(2 * x.rank)]
    mode = d.choose("constant", "constant", "reflect", "edge", "wrap")
    require(mode == "constant" or all(min(shape) > 2 for shape in x.shapes))
    if mode == "constant" and min(map(min, x.shapes)) > 1 and d.chance(0.3):
        pads[d.below(len(pads))] = -1
    filling = {"constant_value" if d.opset > 10 else "value": x.dtype.type(3)} if mode == "constant" else {}
    return d.op("Pad", x, pads=pads, mode=mode, **d.choose({}, filling))


def index(d):
    x = d.pick(ranks=range(1, 5))
    axis = d.below(x.rank)
    length = min(shape[axis] for shape in x.shapes)
    require(length)

    def indices(shape):
        arrays = [d.rng.integers(-length, length, shape) for _ in x.runs]
        return d.input(np.int64, shape, arrays=arrays) if d.chance(0.5) else d.constant(arrays[0])

    least = [min(sizes) for sizes in zip(*x.shapes, strict=True)]
    if d.chance(0.6):
        return d.op("Gather", x, indices(d.choose([], [3], [2, 2])), axis=axis)
    if d.chance(0.5):
        return d.op("GatherElements", x, indices([min(size, 2) for size in least]), axis=axis)
    if d.chance(0.5):
        return d.op("ScatterElements", x, indices([1] * x.rank), d.weights(x.dtype, [1] * x.rank), axis=axis)
    return d.op("GatherND", x, d.constant([[d.below(least[0])], [0]]))


def sized_by_data(d):
    x = d.pick(ranks=range(1, 4))
    return d.choose(
        lambda: d.op("NonZero", x),
        lambda: d.op("Unique", x),
        lambda: d.op("Compress", x, d.op("Reshape", d.op("Cast", x, to=onnx_type(bool)), shape=[-1])),
    )()


def through_a_sequence(d):
    x = d.pick("fi", range(1, 5))
    axis, parts, result = axis_of(d, x), d.name(), d.name()
    if d.chance(0.7):
        split = d.choose({}, {"split": np.int64(1)}, {"split": np.int64(2)})
        first, read = d.node("SplitToSequence", [x], [parts], {"axis": axis, "keepdims": d.below(2), **split})
    else:
        first, read = d.node("SequenceConstruct", [x, d.pick(ranks=[x.rank])], [parts], {})
    if d.chance(0.7):
        second, more = d.node("SequenceAt", [None], [result], {"position": np.int64(d.choose(0, -1))})
    else:
        second, more = d.node("ConcatFromSequence", [None], [result], {"axis": 0, "new_axis": d.below(2)})
    second.input[0] = parts
    return d.add([first, second], read + more, [result])[0]


def contrib(d):
    x = d.pick("f")
    if d.chance(0.6):
        return d.op("ExpandDims", x, d.constant(d.below(x.rank + 1), np.int32), domain="com.microsoft")
    return d.op("Gelu", x, domain="com.microsoft")


def quantise(d):
    x, dtype = d.pick("f"), d.choose(np.uint8, np.int8)
    if d.chance(0.25):
        return d.op("DequantizeLinear", *d.op("DynamicQuantizeLinear", x, outputs=3))
    shape, settings = [], {}
    if x.rank and d.opset >= 13 and d.chance(0.4) and x.dims[axis := d.below(x.rank)]:
        shape, settings = [x.dims[axis]], {"axis": axis}
    scale, zero = d.constant(d.rng.uniform(0.01, 0.1, shape), np.float32), d.weights(dtype, shape, "spread")
    quantised = d.op("QuantizeLinear", x, scale, zero, **settings)
    return d.op("DequantizeLinear", quantised, scale, zero, **settings) if d.chance(0.7) else quantised


def quantised_product(d):
    """With scales and biases as a quantiser writes them, so that results do not saturate."""
    x = image(d, np.uint8)
    is_conv, maps = d.chance(0.6), d.below(5, 2)
    settings = window(d, x) if is_conv else {}
    require(is_conv or x.dims[-1])
    shape = [maps, x.dims[1], *settings["kernel_shape"]] if is_conv else [x.dims[-1], maps]
    # Seven bits, since onnxruntime's sums of two products saturate on some CPUs.
    weights = d.constant(d.rng.integers(-63, 64, shape), np.int8)
    zero = d.constant(d.below(140, 110), np.uint8)
    if d.chance(0.3):
        return d.op("ConvInteger" if is_conv else "MatMulInteger", x, weights, zero, **settings)
    channels = d.choose([], [maps])
    scales = d.constant(d.rng.uniform(0.002, 0.01, channels), np.float32)
    operands = [
        x,
        d.constant(0.02, np.float32),
        zero,
        weights,
        scales,
        d.constant(np.zeros(channels), np.int8),
    ]
    operands += [d.constant(0.03, np.float32), d.constant(128, np.uint8)]
    if is_conv and d.chance(0.8):
        operands.append(d.constant(d.rng.integers(-5000, 5000, maps), np.int32))
    return d.op("QLinearConv" if is_conv else "QLinearMatMul", *operands, **settings)


def measure(d):
    return d.op(d.choose("Shape", "Shape", "Shape", "Size"), d.pick())


def size(d):
    """One element, computed from a dim as exporters do it, or as they should not."""
    x = d.pick(ranks=range(1, 6))
    moving = [axis for axis, dim in enumerate(x.dims) if dim is None]
    value = d.op("Gather", d.op("Shape", x), d.constant([d.choose(*moving) if moving else d.below(x.rank)]))
    dtype = d.choose(np.int64, np.int64, np.int32, np.float32, np.float64)
    if dtype != np.int64:
        value = d.op("Cast", value, to=onnx_type(dtype))
    if np.dtype(dtype).kind == "f":
        factor = d.constant([d.choose(0.5, 2, 3, 0.7, 0.7, 0.35, 0.1, 1 / 3, 0.58, 1.1)], dtype)
        value = d.op(d.choose("Mul", "Mul", "Div"), value, factor, is_exact=True)
        value = d.op(d.choose("Floor", "Ceil", "Identity", "Round"), value)
    for _ in range(d.below(3) if np.dtype(dtype).kind == "i" else 0):
        op = d.choose("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        other = d.constant([d.choose(1, 2, 3, 7, -1, -3, 2**30 + 1, np.iinfo(dtype).max)], dtype)
        settings = {"fmod": d.below(2)} if op == "Mod" else {}
        value = d.op(op, *d.choose((value, other), (other, value), (value, value)), **settings)
    return value if dtype == np.int64 else d.op("Cast", value, to=onnx_type(np.int64))


def use_a_size(d):
    x, count = d.pick(), size(d)
    if d.chance(0.2):
        return count
    if d.chance(0.3):
        return d.op("Slice", x, starts=[0], ends=count, axes=[axis_of(d, x)])
    require(all(abs(int(run[0][0])) <= 300 for run in count.runs))
    one = d.constant([1])
    return d.choose(
        lambda: d.op("ConstantOfShape", count),
        lambda: d.op("Range", d.constant(0), d.op("Squeeze", count, axes=[0]), d.constant(d.choose(1, 2))),
        lambda: d.op("Reshape", x, d.op("Concat", count, d.constant([-1]), axis=0)),
        lambda: d.op("Expand", x, d.op("Concat", count, *[one] * x.rank, axis=0)),
        lambda: d.op("Reshape", d.op("Reshape", x, shape=[-1]), d.op("Shape", x)),
    )()


MOVES = {
    new_input: 3, unary: 12, activation: 3, binary: 14, power: 1, compare: 3, where: 4, cast: 6, reduce: 6,
    long_reduction: 0.1, along_an_axis: 4, normalise: 2, product: 3, convolve: 1, pool: 1, resize: 1, rearrange: 8,
    cut: 4, pad: 2, index: 3, sized_by_data: 0.7, through_a_sequence: 1, contrib: 0.5, quantise: 2,
    quantised_product: 0.7, measure: 4, use_a_size: 6,
}  # fmt: skip
"""Each with how often it is tried."""
