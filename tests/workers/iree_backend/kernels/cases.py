"""Seeded graphs of ragged shapes for each family of kernels. Many stand side by side in one model."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Cases:
    def __init__(self, seed, opset=21):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.inputs, self.weights, self.outputs, self.feeds, self.labels = [], [], [], [], {}, []
        self._count, self._label = 0, []

    def model(self):
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "cases", self.inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def size(self, low, high):
        return int(self.random.integers(low, high + 1))

    def array(self, shape, dtype=np.float32):
        if dtype == np.bool_:
            return self.random.random(shape) < 0.8
        if np.issubdtype(dtype, np.integer):
            return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return self.random.standard_normal(shape).astype(dtype)

    def input(self, shape, dtype=np.float32, dynamic=None, values=None):
        """`dynamic` names some of the axes."""
        name = self._name()
        self.feeds[name] = self.array(shape, dtype) if values is None else np.asarray(values, dtype)
        dims = [(dynamic or {}).get(axis, size) for axis, size in enumerate(shape)]
        self.inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)
        )
        self._label.append(f"{np.dtype(dtype)}{list(shape)}{list(dynamic or ())}")
        return name

    def dynamic(self, *axes):
        """Names for those axes, half of the time."""
        return {axis: self._name() for axis in axes} if self.pick(True, False) else {}

    def dim(self):
        return self._name()

    def weight(self, array, dtype=None):
        self.weights.append(numpy_helper.from_array(np.asarray(array, dtype), self._name()))
        self._label.append(str(list(np.shape(array))))
        return self.weights[-1].name

    def op(self, op, *operands, results=1, **attributes):
        """A list is a constant of int64, and a number one of float32."""
        names = [
            each
            if isinstance(each, str)
            else self.weight(each, np.int64 if isinstance(each, list) else np.float32)
            for each in operands
        ]
        outputs = [self._name() for _ in range(results)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        self._label.append(f"{op}{attributes or ''}")
        return outputs[0] if results == 1 else outputs

    def output(self, *names):
        self.outputs += names
        self.labels += [" ".join(self._label)] * len(names)
        self._label = []

    def _name(self):
        self._count += 1
        return f"t{self._count}"


def _finished(c, y):
    """Some elementwise work, which a kernel should take in."""
    return c.pick(
        lambda: y,
        lambda: c.op("Relu", y),
        lambda: c.op("Mul", y, c.op("Sigmoid", y)),
        lambda: c.op("Gelu", y, approximate=c.pick("none", "tanh")),
        lambda: c.op("Clip", c.op("LeakyRelu", y), -0.5, 1.5),
    )()


def product(c):
    rows, depth, columns = (
        c.pick(1, c.size(2, 20), c.size(20, 300)),
        c.pick(c.size(1, 70), 400),
        c.size(1, 200),
    )
    dtype, dynamic = c.pick(np.float32, np.float32, np.float16), c.dynamic(0)
    weights = c.array((depth, columns), dtype) / dtype(depth**0.5)
    if c.pick(True, False):
        flips = {"transA": c.pick(0, 1), "transB": c.pick(0, 1)}
        x = c.input((depth, rows), dtype) if flips["transA"] else c.input((rows, depth), dtype, dynamic)
        operands = c.weight(weights.T if flips["transB"] else weights), c.weight(c.array(columns, dtype))
        c.output(c.op("Gemm", x, *operands, alpha=c.pick(1.0, 0.5), beta=c.pick(1.0, 2.0), **flips))
        return
    y = c.op(
        "MatMul",
        c.input((2, rows, depth), dtype, c.dynamic(0) | ({1: dynamic[0]} if dynamic else {})),
        c.weight(weights),
    )
    y = c.op("Add", y, c.input((rows, columns), dtype, dynamic))
    c.output(
        y, _finished(c, c.op("Cast", y, to=TensorProto.FLOAT) if dtype == np.float16 else c.op("Neg", y))
    )


def _window(c, *, dilates=True):
    """Attributes, the filter's sizes and an input's lengths."""
    count = c.pick(1, 1, 2, 2, 2, 3)
    filters = [c.pick(1, 2, 3, 3, 5, 9 if count == 1 else 3) for _ in range(count)]
    is_padded = c.pick(True, True, False)
    attributes = {
        "strides": [c.pick(1, 1, 2, 3) for _ in filters],
        "dilations": [c.pick(1, 1, 1 + dilates) for _ in filters],
        "pads": [c.size(0, size - 1) * is_padded for size in filters * 2],
    }
    return attributes, filters, [2 * size + c.size(0, (90, 18, 4)[count - 1]) for size in filters]


def _channels(c):
    """Groups, and the inputs and the results of each."""
    return c.pick((1, c.size(1, 40), c.size(1, 70)), (1, 16, 32), (c.size(2, 3), c.size(1, 9), c.size(1, 20)))


def _convolved(c, groups, depth, columns):
    attributes, filters, lengths = _window(c)
    x = c.input((c.size(1, 2), groups * depth, *lengths), dynamic=c.dynamic(0, 2))
    weights = c.array((groups * columns, depth, *filters)) / np.float32(np.sqrt(depth * np.prod(filters)))
    return c.op("Conv", x, c.weight(weights), c.weight(c.array(groups * columns)), group=groups, **attributes)


def convolution(c):
    c.output(_finished(c, _convolved(c, *_channels(c))))


def three_by_three(c):
    depth, columns = c.size(32, 50), c.size(32, 50)
    x = c.input((c.size(1, 2), depth, c.size(8, 15), c.size(8, 15)), dynamic=c.dynamic(0, 2, 3))
    weights = c.weight(c.array((columns, depth, 3, 3)) / np.float32(3 * depth**0.5))
    c.output(_finished(c, c.op("Conv", x, weights, pads=[c.size(0, 2) for _ in range(4)])))


def depthwise(c):
    c.output(_finished(c, _convolved(c, c.size(2, 150), 1, 1)))


def transposed(c):
    (attributes, filters, lengths), (groups, depth, columns) = _window(c), _channels(c)
    attributes["dilations"] = [1 if stride > 1 else c.pick(1, 2) for stride in attributes["strides"]]
    longer = [c.size(0, stride - 1) for stride in attributes["strides"]]
    x = c.input((c.size(1, 2), groups * depth, *lengths), dynamic=c.dynamic(0, 2))
    operands = c.weight(c.array((groups * depth, columns, *filters)) / 4), c.weight(c.array(groups * columns))
    c.output(
        _finished(c, c.op("ConvTranspose", x, *operands, group=groups, output_padding=longer, **attributes))
    )


def branches(c):
    """Padding, upsampling and concatenation between convolutions."""
    first, second = c.size(2, 40), c.size(2, 40)
    x = c.op(
        "Conv", c.input((2, 3, c.size(3, 6), c.size(3, 6)), dynamic=c.dynamic(0)), c.array((first, 3, 1, 1))
    )
    padded = c.op(
        "Pad", x, [0, 0, *(heads := [c.size(0, 2), c.size(0, 2)]), 0, 0, 2 - heads[0], 2 - heads[1]]
    )
    joined = c.op("Concat", c.op("Conv", padded, c.array((second, first, 3, 3)) / 9), c.op("Neg", x), axis=1)
    how = c.pick({}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})
    larger = c.op("Resize", _finished(c, joined), "", np.array([1, 1, 2, c.pick(1, 4)], np.float32), **how)
    c.output(c.op("Conv", larger, c.array((5, first + second, 2, 2)) / 9))


def pool(c):
    kind, channels = c.pick("MaxPool", "AveragePool"), c.size(1, 40)
    attributes, filters, lengths = _window(c, dilates=kind == "MaxPool")
    x = c.input((2, 3, *lengths), dynamic=c.dynamic(0, 2))
    x = c.op("Conv", x, c.weight(c.array((channels, 3, *[1] * len(filters)))))
    own = {"count_include_pad": c.pick(0, 1)} if kind == "AveragePool" else {}
    c.output(c.op(kind, x, kernel_shape=filters, **attributes, **own), c.op("GlobalAveragePool", x))


def integers(c):
    is_convolution = c.pick(True, True, False)
    x_type, w_type = c.pick((np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8))
    if is_convolution:
        (attributes, filters, lengths), channels = (
            _window(c),
            c.pick(_channels(c), _channels(c), (c.size(2, 40), 1, 1)),
        )
        attributes["group"], depth, columns = channels[0], channels[1], channels[0] * channels[2]
        x = c.input((2, channels[0] * depth, *lengths), x_type, c.dynamic(0, 2))
        shape = (columns, depth, *filters)
    else:
        attributes, shape = {}, (c.size(1, 300), columns := c.size(1, 100))
        x = c.input((c.size(1, 50), shape[0]), x_type, c.dynamic(0))
    weights, x_zero = c.weight(c.array(shape, w_type)), c.weight(c.array((), x_type))
    w_zero = c.pick(c.array((), w_type), w_type(0), w_type(128 * (w_type == np.uint8)))
    # Powers of two, so that every form has one right answer.
    scales = 2.0**-4, c.weight(2.0 ** -c.random.integers(5, 8, columns), np.float32), 2.0**3
    zeros = c.weight(np.full(columns, w_zero)), c.weight(c.array((), x_type) // 4 * 2)
    form, op = c.pick("Integer", "QLinear", "QDQ"), "Conv" if is_convolution else "MatMul"
    if form == "Integer":
        c.output(c.op(f"{op}Integer", x, weights, x_zero, c.weight(w_zero), **attributes))
    elif form == "QLinear":
        bias = [c.weight(c.random.integers(-9999, 9999, columns), np.int32)] * is_convolution
        operands = x, scales[0], x_zero, weights, scales[1], zeros[0], scales[2], zeros[1], *bias
        c.output(c.op(f"QLinear{op}", *operands, **attributes))
    else:
        right = c.op("DequantizeLinear", weights, scales[1], zeros[0], axis=int(not is_convolution))
        y = c.op(op, c.op("DequantizeLinear", x, scales[0], x_zero), right, **attributes)
        c.output(c.op("QuantizeLinear", y, scales[2], zeros[1]))


def dynamic_quantisation(c):
    depth, columns = c.size(2, 100), c.size(1, 60)
    x = c.input((c.size(1, 2), c.size(1, 30), depth), dynamic=c.dynamic(0, 1))
    stored, scale, zero = c.op("DynamicQuantizeLinear", x, results=3)
    y = c.op("MatMulInteger", stored, c.weight(c.array((depth, columns), np.int8)), zero)
    c.output(
        c.op("Mul", c.op("Cast", y, to=TensorProto.FLOAT), c.op("Mul", scale, c.weight(c.array(columns)))),
        zero,
    )


def attention(c):
    batch, heads, shared = c.size(1, 2), c.size(1, 2), c.pick(1, 3)
    queries, keys = c.pick(1, c.size(2, 40), c.size(130, 200)), c.pick(c.size(1, 40), c.size(60, 200))
    depth, width, names = c.pick(32, 64, c.size(1, 50)), c.pick(32, 64, c.size(1, 80)), c.dynamic(0, 1, 2)

    def named(**axes):
        return {int(axis[1:]): names[which] for axis, which in axes.items() if names}

    def repeated(size):
        x = c.op(
            "Transpose", c.input((batch, keys, heads, size), dynamic=named(_0=0, _1=2)), perm=[0, 2, 1, 3]
        )
        spread = c.op("Expand", c.op("Unsqueeze", x, [2]), [1, 1, shared, 1, 1])
        return c.op("Reshape", spread, [0, heads * shared, -1, size])

    q = c.op("Mul", c.input((batch, heads * shared, queries, depth), dynamic=named(_0=0, _2=1)), 0.5)
    scores = c.op("Div", c.op("MatMul", q, c.op("Transpose", repeated(depth), perm=[0, 1, 3, 2])), depth**0.5)
    if c.pick(True, False):
        scores = c.op("Add", scores, c.input((batch, 1, 1, keys), dynamic=named(_0=0, _3=2)))
    if c.pick(True, False):
        kept = np.tri(queries, keys, keys - queries - 1, bool)  # The first rows may have no key at all.
        scores = c.op("Where", c.input(kept.shape, np.bool_, named(_0=1, _1=2), kept), scores, -np.inf)
    weights = c.op("Softmax", scores)
    if c.pick(True, False):
        weights = c.op("Where", c.op("IsNaN", weights), c.pick(0.0, 0.25), weights)
    c.output(c.op("MatMul", weights, repeated(width)))


def relative_attention(c):
    """As in DeBERTa: the scores gain terms that are looked up by distance, in products with each head's own weights."""
    batch, heads, tokens, reach, width = (
        c.size(1, 2),
        c.size(1, 3),
        c.size(2, 70),
        c.size(2, 40),
        c.pick(8, 24),
    )
    names = c.dynamic(0, 1)

    def operand():
        x = c.input((batch, tokens, heads, width), dynamic=names)
        sizes = c.op("Concat", [-1], c.op("Shape", x, start=1, end=2), [width], axis=0)
        return x, c.op("Reshape", c.op("Transpose", x, perm=[0, 2, 1, 3]), sizes)

    (x, q), (_, k), (_, v) = operand(), operand(), operand()
    repeats = c.op("Concat", c.op("Shape", x, end=1), [1, 1], axis=0)
    by_distance = c.op("MatMul", q, c.op("Tile", c.array((heads, width, reach)), repeats))
    distances = c.random.integers(-reach, reach, (tokens, tokens))
    distances = c.input(distances.shape, np.int64, names and {0: names[1], 1: names[1]}, distances)
    scores = c.op("MatMul", q, c.op("Transpose", k, perm=[0, 2, 1]))
    bias = c.op("GatherElements", by_distance, c.op("Expand", distances, c.op("Shape", scores)), axis=-1)
    bias = c.pick(lambda: bias, lambda: c.op("Transpose", bias, perm=[0, 2, 1]))()
    c.output(c.op("MatMul", c.op("Softmax", c.op("Mul", c.op("Add", scores, bias), 0.2)), v))


def einsum(c):
    """With weights, or as an attention."""
    sizes, names = {letter: c.size(1, 20) for letter in "bqkhde"}, c.dynamic(*"bqk")

    def given(letters):
        dynamic = {axis: names[letter] for axis, letter in enumerate(letters) if letter in names}
        return c.input([sizes[letter] for letter in letters], dynamic=dynamic)

    if equation := c.pick("", "qbe,ehd->qbhd", "qbhd,ehd->bqe", "bhqd,hde->bhqe", "qe,de->dq"):
        x, weights = equation.partition("->")[0].split(",")
        y = c.op("Einsum", given(x), c.array([sizes[letter] for letter in weights]), equation=equation)
    else:
        scores = c.op("Einsum", given("bqhd"), given("bkhd"), equation="bqhd,bkhd->bhqk")
        y = c.op("Einsum", c.op("Softmax", scores), given("bkhe"), equation="bhqk, bkhe -> bqhe")
    c.output(c.op("Relu", y))


def unit_rows(c):
    depth, columns = c.size(1, 30), c.size(2, 90)
    x = c.op("MatMul", c.input((c.size(2, 20), depth), dynamic=c.dynamic(0)), c.array((depth, columns)))
    c.output(c.op("Div", x, c.op(c.pick("ReduceL1", "ReduceL2", "ReduceSumSquare"), x, [c.pick(0, 1, 1)])))


def resize(c):
    """After a convolution the channels are innermost, and else an axis that is resized."""
    channels, sizes = c.size(1, 40), [c.size(1, 12), c.size(2, 40)]
    x = c.input((c.size(1, 2), channels, *sizes), dynamic=c.dynamic(0, 2, 3))
    x = c.pick(lambda: x, lambda: c.op("Conv", x, c.array((channels, channels, 1, 1))))()
    how = {
        "mode": c.pick("linear", "linear", "nearest"),
        "nearest_mode": c.pick("ceil", "floor", "round_prefer_ceil", "round_prefer_floor"),
        "coordinate_transformation_mode": c.pick(
            "align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"
        ),
    }
    if c.pick(True, False):
        y = c.op("Resize", x, "", np.array([1, 1, c.pick(1, 2), c.pick(0.5, 16)], np.float32), **how)
    else:
        y = c.op(
            "Resize", x, "", "", c.op("Concat", c.op("Shape", x, end=2), [c.size(1, 30), 45], axis=0), **how
        )
    c.output(_finished(c, y))


def standard_attention(c):
    """ONNX's own op, which needs opset 23."""
    batch, heads, shared, width = c.size(1, 2), c.size(1, 2), c.pick(1, 3), c.pick(16, 24, 64)
    queries, keys, names = c.pick(1, c.size(2, 150)), c.size(2, 150), c.dynamic(0, 1, 2)
    dtype, is_flat = c.pick(np.float32, np.float32, np.float16), c.pick(True, False)
    attributes = {"is_causal": c.pick(0, 1), "softcap": c.pick(0.0, 2.0), **c.pick({}, {"scale": 0.3})}
    attributes |= {"q_num_heads": heads * shared, "kv_num_heads": heads} if is_flat else {}

    def operand(count, length, name):
        shape = (batch, length, count * width) if is_flat else (batch, count, length, width)
        return c.input(shape, dtype, names and {0: names[0], len(shape) - 2: names[name]})

    def mask(kind):
        values = c.array((queries, keys), kind)
        values[0] = False if kind == np.bool_ else -np.inf
        return c.input(values.shape, kind, names and {0: names[1], 1: names[2]}, values)

    operands = [operand(heads * shared, queries, 1), operand(heads, keys, 2), operand(heads, keys, 2)]
    operands += c.pick(list, lambda: [mask(np.bool_)], lambda: [mask(dtype)])()
    c.output(c.op("Attention", *operands, **attributes))


def norm(c):
    shape = (c.size(1, 3), c.size(2, 70), c.pick(c.size(2, 70), 1500))
    x = c.op("Add", c.input(shape, dynamic=c.dynamic(0, 2)), 3.0)
    last = c.op("Transpose", x, perm=[0, 2, 1])
    scale, bias = (c.weight(c.array(shape[1])) for _ in range(2))

    def root_mean_square():
        mean = c.op("ReduceMean", c.op("Pow", last, 2.0), [-1])
        return c.op("Mul", c.op("Div", last, c.op("Sqrt", c.op("Add", mean, 1e-6))), scale)

    y = c.pick(
        lambda: c.op("LayerNormalization", last, scale, bias),
        lambda: c.op("InstanceNormalization", x, scale, bias),
        lambda: c.op("Softmax", x, axis=c.pick(1, 2)),
        lambda: c.op("ReduceSum", x, c.pick([0], [1], [2], [0, 2], [1, 2]), keepdims=c.pick(0, 1)),
        root_mean_square,
    )()
    c.output(_finished(c, y))


def codes(c):
    rows, block, bits = c.pick(1, c.size(2, 7), c.size(15, 40)), c.pick(16, 32, 32, 128), c.pick(4, 4, 8)
    depth, columns = c.pick(block * c.size(1, 5), c.size(1, 300), 2200), c.pick(c.size(1, 40), 700)
    blocks, level = -(-depth // block), c.pick(0, 4, 4)
    x = c.array((rows, depth))
    if level:  # Rounding these to 8 bits loses nothing, so the result can be held to the usual tolerance.
        x = np.where(np.arange(depth) % 16, np.rint(x * 30).clip(-127, 127), 127) * 0.5 ** (
            np.arange(depth) // 128 % 3
        )
    zero_points = c.pick(
        lambda: "",
        lambda: c.weight(c.array((columns, -(-blocks * bits // 8)), np.uint8)),
        lambda: c.weight(c.array((columns, blocks)) + np.float32(8)) if bits == 4 and not level else "",
    )()
    y = c.op(
        "MatMulNBits",
        c.input((rows, depth), dynamic=c.dynamic(0), values=x),
        c.weight(c.array((columns, blocks, block * bits // 8), np.uint8)),
        c.array((columns, blocks)) / (depth**0.5 * 2**bits * (30 if level else 1)),
        zero_points,
        "",
        c.pick("", c.weight(c.array(columns))),
        domain="com.microsoft",
        **{"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level},
    )
    c.output(_finished(c, y))


def decoder(c):
    """A first prompt with padding, a step, or a later turn; with a cache that grows, or one with room to spare."""
    heads, group, width = c.pick(1, 2, 3), c.pick(1, 3, 8), c.pick(16, 48, 64)
    batch, new, earlier = c.pick(
        (2, c.size(2, 70), 0), (2, 1, c.size(1, 40)), (1, 1, 700), (1, c.size(2, 50), 150)
    )
    total, is_dynamic = earlier + new, c.pick(True, False)
    past = c.pick(earlier, total + 5) if is_dynamic or earlier else total
    names = {role: {1 + (role == "past"): c.dim()} if is_dynamic else {} for role in ("new", "past", "total")}
    widths = c.pick([heads * (group + 2)], [heads * group, heads, heads])
    operands = [*(c.input((batch, new, each * width), dynamic=names["new"]) for each in widths), "", ""][:3]
    operands += [c.input((batch, heads, past, width), dynamic=names["past"]) for _ in range(2)]
    operands += [c.input([batch], np.int32, values=[total - 1, c.size(0, total - 1)][:batch])]
    length = c.op("Gather", c.op("Shape", c.input((1, total), dynamic=names["total"])), c.weight(1, np.int64))
    angles = c.array((total, c.pick(8, width // 2)))
    operands += [c.op("Cast", length, to=TensorProto.INT32), np.cos(angles), np.sin(angles), ""]
    bias = {2: names["new"][1], 3: names["total"][1]} if is_dynamic else {}
    operands += [c.pick(str, str, lambda: c.input((1, heads * group, new, total), dynamic=bias))()]
    operands += [c.pick("", c.array(heads * group))]
    attributes = {
        **{"num_heads": heads * group, "kv_num_heads": heads, "local_window_size": c.pick(-1, -1, 9, 100)},
        **{"do_rotary": c.pick(0, 1, 1), "rotary_interleaved": c.pick(0, 1), "softcap": c.pick(0.0, 2.0)},
    }
    y, *present = c.op("GroupQueryAttention", *operands, results=3, domain="com.microsoft", **attributes)
    c.output(_finished(c, y), *present)


def sliding(c):
    """A prompt, a step or a later turn, before or after the cache has dropped tokens. The queries are turned apart."""
    (heads, group, width), window = c.pick((1, 4, 64), (2, 1, 48)), c.pick(1, 9, 140)
    batch, new, earlier = c.pick(
        (2, c.size(2, 200), 0), (2, 1, c.size(1, 400)), (1, c.size(2, 50), c.size(1, 300))
    )
    total, room, names = earlier + new, window + c.pick(0, 1, 20), c.dynamic(1)
    q, k, v = (c.input((batch, new, heads * count * width), dynamic=names) for count in (group, 1, 1))
    angles, sections = c.array((200, 20)), {"mrope_section": [9, 6, 5], "mrope_layout": c.pick(0, 1)}
    places = c.random.integers(200, size=(3, batch, new))
    positions = c.input(places.shape, np.int64, {2: names[1]} if names else {}, places)
    how = {"num_heads": heads * group, "domain": "com.microsoft"}
    tables = np.cos(angles), np.sin(angles)
    q = c.op("MRotaryEmbedding", q, positions, *tables, rotary_embedding_dim=40, **sections, **how)
    rooms = c.dynamic(2)
    past = [c.input((batch, heads, room, width), dynamic=rooms) for _ in range(2)]
    lasts = c.input([batch], np.int32, values=[total - 1, c.size(new, total) - 1][:batch])
    how |= {"kv_num_heads": heads, "local_window_size": window, "sliding_window_cache": 1}
    c.output(*c.op("GroupQueryAttention", q, k, v, *past, lasts, c.weight(total, np.int32), results=3, **how))


def states(c):
    """A convolution, and linear attention over its channels."""
    (queries, heads), depth, width = c.pick((2, 2), (1, 3), (4, 2)), c.pick(5, 32, 128), c.pick(3, 70, 128)
    batch, tokens, taps, names = c.size(1, 2), c.pick(1, 2, c.size(3, 40)), c.size(2, 4), c.dynamic(1)
    parts, how = [queries * depth, min(queries, heads) * depth, heads * width], {"domain": "com.microsoft"}
    x = c.op("Transpose", c.input((batch, tokens, sum(parts)), dynamic=names), perm=[0, 2, 1])
    operands = (
        c.array((sum(parts), 1, taps)) / 2,
        c.pick("", c.array(sum(parts))),
        c.input((batch, sum(parts), taps - 1)),
    )
    y, history = c.op(
        "CausalConvWithState", x, *operands, results=2, activation=c.pick("none", "silu"), **how
    )
    q, k, v = c.op("Split", c.op("Transpose", y, perm=[0, 2, 1]), parts, axis=2, results=3)
    k = c.op("Reshape", c.op("LpNormalization", c.op("Reshape", k, [0, 0, -1, depth])), [0, 0, -1])
    shares = c.random.random((2, batch, tokens, heads))
    gates = [c.input(each.shape, dynamic=names, values=each) for each in (np.log(shares[0]), shares[1])]
    how |= {
        "q_num_heads": queries,
        "kv_num_heads": heads,
        "update_rule": c.pick("gated_delta", "gated", "delta"),
    }
    y, state = c.op(
        "LinearAttention", q, k, v, c.input((batch, heads, depth, width)), *gates, results=2, **how
    )
    c.output(_finished(c, y), history, state)


FAMILIES = {
    each.__name__: each
    for each in (
        product,
        convolution,
        three_by_three,
        depthwise,
        transposed,
        branches,
        pool,
        integers,
        dynamic_quantisation,
        attention,
        relative_attention,
        resize,
        einsum,
        unit_rows,
        norm,
        codes,
        decoder,
        sliding,
        states,
    )
}


def everything(c):
    for family in (*FAMILIES.values(), integers):
        family(c)
