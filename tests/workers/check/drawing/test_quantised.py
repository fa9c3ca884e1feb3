"""Quantised shards get values as a quantiser writes them, so faults show and one-step flips do not."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.harness.building import parse
from tests.workers.check.impostors import Compiler, outcome, shard_of
from workers.check.drawing.trials import Trials
from workers.check.drawing.values import Style
from workers.inference import open_shard

CHANNELS = 16


def network(form, blocks, stored="uint8", *, pooled=False):
    """Residual blocks of two convolutions. The check never sees the weights, so they are all ones."""
    lines, weights = [], {}

    def grid(name):
        weights.update({f"{name}s": np.float32(1), f"{name}z": np.ones((), stored)})
        return f"{name}, {name}s, {name}z"

    def real(name):
        lines.append(f"{name}_{len(lines)} = DequantizeLinear({grid(name)})")
        return lines[-1].split()[0]

    def quantise(source, name):
        lines.append(f"{name} = QuantizeLinear({source}{grid(name).removeprefix(name)})")

    def convolve(source, name):
        w, b = f"{name}w", f"{name}b"
        weights[w], weights[b] = np.ones((CHANNELS, CHANNELS, 3, 3), np.int8), np.ones(CHANNELS, np.int32)
        weights.update({f"{w}s": np.ones(CHANNELS, np.float32), f"{w}z": np.ones(CHANNELS, np.int8)})
        if form == "operators":
            operands = f"{grid(source)}, {w}, {w}s, {w}z{grid(name).removeprefix(name)}, {b}"
            return lines.append(f"{name} = QLinearConv<pads = [1, 1, 1, 1]>({operands})")
        weights[f"{b}s"], data = np.ones(CHANNELS, np.float32), real(source)
        lines.append(
            f"{w}f = DequantizeLinear<axis = 0>({w}, {w}s, {w}z)  {b}f = DequantizeLinear<axis = 0>({b}, {b}s)"
        )
        lines.append(f"{name}f = Conv<pads = [1, 1, 1, 1]>({data}, {w}f, {b}f)")
        return quantise(f"{name}f", name)

    quantise("x", "r0")
    for n in range(blocks):
        convolve(f"r{n}", f"a{n}")
        convolve(f"a{n}", f"c{n}")
        total = f"r{n + 1}"
        if form == "operators":
            operands = f"{grid(f'r{n}')}, {grid(f'c{n}')}{grid(total).removeprefix(total)}"
            lines.append(f"{total} = com.microsoft.QLinearAdd({operands})")
        else:
            summed = f"{total}f = Add({real(f'r{n}')}, {real(f'c{n}')})"
            lines.append(summed)
            quantise(f"{total}f", total)
    last = f"r{blocks}"
    if pooled:
        mean = f"mean = GlobalAveragePool({real(last)})"
        lines.append(mean)
        quantise("mean", last := "pool")
    result = real(last)
    head = f"g (float[1,{CHANNELS},12,12] x) => (float[1,{CHANNELS},?,?] {result})"
    model = parse(f"{head} {{ {chr(10).join(lines)} }}", com_microsoft=1)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in weights.items())
    return model


def changed(place, change):
    def fault(node, nodes):
        node.input[place] = change(nodes, node.input[place])

    return fault


def zeroed(nodes, operand):
    wide = nodes.op("Cast", operand, to=TensorProto.INT32)
    return nodes.op("CastLike", nodes.op("Sub", wide, wide), operand)


def first_for_all(nodes, operand):
    return nodes.op(
        "Expand", nodes.op("Gather", operand, nodes.scalar(TensorProto.INT64, 0)), nodes.op("Shape", operand)
    )


def in_sixteen_bits(nodes, operand):
    return nodes.op("Cast", nodes.op("Cast", operand, to=TensorProto.INT16), to=TensorProto.INT32)


def times(factor):
    return lambda nodes, operand: nodes.op("Mul", operand, nodes.scalar(TensorProto.FLOAT, factor))


def halves_upwards(node, nodes):
    steps = nodes.op("Add", nodes.op("Div", *node.input[:2]), nodes.scalar(TensorProto.FLOAT, 0.5))
    node.input[0] = nodes.op("Mul", nodes.op("Floor", steps), node.input[1])


def truncating(node, nodes):
    node.input[0] = nodes.op("Mul", nodes.op("Floor", nodes.op("Div", *node.input[:2])), node.input[1])


FAULTS = {
    "the bias is dropped": ("operators", "QLinearConv", changed(8, zeroed)),
    "the bias is cut to 16 bits": ("operators", "QLinearConv", changed(8, in_sixteen_bits)),
    "one channel's scale serves all": ("operators", "QLinearConv", changed(4, first_for_all)),
    "the weights' zero point is dropped": ("operators", "QLinearConv", changed(5, zeroed)),
    "the input's zero point is dropped": ("operators", "QLinearConv", changed(2, zeroed)),
    "an addend's scale is 1% off": ("operators", "QLinearAdd", changed(4, times(1.01))),
    "the bias is dropped, in QDQ": ("qdq", "Conv", changed(2, times(0))),
    "halves round upwards": ("qdq", "QuantizeLinear", halves_upwards),
    "steps are truncated": ("qdq", "QuantizeLinear", truncating),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_early_layer_of_a_deep_shard_is_found(fault):
    form, op, planted = FAULTS[fault]
    assert outcome(Compiler(op, planted, only=2).verdict(network(form, blocks=4))) == "mismatch"


def a_few_ulps_off(node, nodes):
    """Exact wherever all scales are powers of two, as code that only orders its arithmetic otherwise is."""
    place = 6 if node.op_type == "QLinearConv" else 1
    scale = node.input[place]
    third = nodes.op("Mul", scale, nodes.scalar(TensorProto.FLOAT, 1 + 2**-23))
    lost = nodes.op(
        "Sub", nodes.op("Sub", third, scale), nodes.op("Mul", scale, nodes.scalar(TensorProto.FLOAT, 2**-23))
    )
    node.input[place] = nodes.op("Add", scale, nodes.op("Mul", lost, nodes.scalar(TensorProto.FLOAT, 128)))


@pytest.mark.parametrize(
    ("form", "op", "stored", "pooled"),
    [("operators", "QLinearConv", "int8", False), ("qdq", "QuantizeLinear", "uint8", True)],
)
def test_flips_that_grow_through_a_deep_shard_are_no_mismatch(form, op, stored, pooled):
    model = network(form, blocks=8, stored=stored, pooled=pooled)
    compiler, shard = Compiler(op, a_few_ulps_off), shard_of(model)
    source = Trials(shard, *open_shard(shard), 1)
    weights = source.weights(Style.ORDINARY)
    code = compiler.build(shard)(weights)
    assert max(np.mean(code.run(t.inputs, None)[0] != t.expected[0]) for t in source.valid(weights)) > 0.05
    assert outcome(compiler.verdict(model)) == "passed"


@pytest.mark.parametrize("style", [Style.ORDINARY, Style.EXACT])
@pytest.mark.parametrize(("form", "stored"), [("operators", "uint8"), ("qdq", "int8")])
def test_results_neither_saturate_nor_vanish(form, stored, style):
    shard = shard_of(network(form, blocks=12, stored=stored))
    source = Trials(shard, *open_shard(shard), 1)
    (result,) = next(source.valid(source.weights(style))).expected
    levels, counts = np.unique(result, return_counts=True)
    assert len(levels) > 100
    assert counts[0] + counts[-1] < 0.1 * result.size


def stored_weights(text, **arrays):
    model = parse(text, com_microsoft=1)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
    )
    return model


DYNAMIC = stored_weights(
    """g (float[8,64] x) => (float[8,32] y) {
        q, xs, xz = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, xz, wz)
        biased = Add(sums, b)
        f = Cast<to = 1>(biased)
        both = Mul(xs, ws)
        real = Mul(f, both)
        y = Tanh(real)
    }""",
    w=np.ones((64, 32), np.int8),
    wz=np.ones(32, np.int8),
    ws=np.ones(32, np.float32),
    b=np.ones(32, np.int32),
)


@pytest.mark.parametrize(
    ("op", "fault"),
    [("Add", changed(1, zeroed)), ("MatMulInteger", changed(3, first_for_all))],
    ids=["the bias", "the zero points"],
)
def test_a_dynamically_quantised_product_does_not_saturate_what_follows(op, fault):
    shard = shard_of(DYNAMIC)
    source = Trials(shard, *open_shard(shard), 1)
    (result,) = next(source.valid(source.weights(Style.ORDINARY))).expected
    assert 0.3 < np.median(np.abs(result)) < 0.9
    assert outcome(Compiler(op, fault).verdict(DYNAMIC)) == "mismatch"
    assert outcome(Compiler().verdict(DYNAMIC)) == "passed"


def test_scales_that_are_inputs_are_realistic_too():
    model = """g (uint8[8,64] a, float s, uint8 z, uint8[64,32] b, float t, uint8 u, float v, uint8 w)
        => (uint8[8,32] y) {
        y = QLinearMatMul(a, s, z, b, t, u, v, w) }"""
    assert outcome(Compiler("QLinearMatMul", changed(4, times(1.05))).verdict(model)) == "mismatch"
    assert outcome(Compiler().verdict(model)) == "passed"
