"""The layers of hybrid decoders, which carry a state of a fixed size, and their gates."""

import numpy as np

from tests.sweep.case import Case
from tests.sweep.cases.transformers import listed
from tests.sweep.cases.windows import written
from tests.sweep.values import F16, F32, normal


def cases():
    for family in (_causal, _linear, _gated):
        yield from family()


def _causal():
    for tokens, taps, attributes, extras in (
        (5, 4, {"activation": "silu"}, "bias past"),
        (1, 3, {}, "past"),
        (2, 4, {"activation": "swish"}, ""),
        (5, 1, {}, "bias"),
        (5, 3, {"dilation": 3}, "past"),
        (5, 19, {}, "past"),
        (5, 3, {"channels_last": 1, "dilation": 2}, "bias past"),
        (5, 4, {"activation": "silu"}, "bias past half"),
        (5, 4, {"activation": "silu"}, "bias past standard"),
    ):
        dtype, history = F16 if "half" in extras else F32, (taps - 1) * attributes.get("dilation", 1)
        x, past = ((2, n, 3, 7) if "channels_last" in attributes else (2, 21, n) for n in (tokens, history))
        feeds = {"open": np.zeros((2, tokens)), "x": normal(*x, dtype=dtype)}
        operands, constants = dict(enumerate("xw")), {"w": normal(21, 1, taps, dtype=dtype, seed=1)}
        if "bias" in extras:
            operands[2], constants["b"] = "b", normal(21, dtype=dtype, seed=2)
        if "past" in extras:
            operands[3], feeds["p"] = "p", normal(*past, dtype=dtype, seed=3)
        yield _case("CausalConvWithState", attributes, operands, feeds, constants, extras)


def _linear():
    for (queries, keys, states), tokens, attributes, extras in (
        ((3, 3, 3), 7, {}, "past"),
        ((3, 3, 6), 1, {"scale": 1.0}, "past"),
        ((6, 1, 3), 7, {"update_rule": "delta"}, "past shared"),
        ((3, 3, 3), 7, {"update_rule": "gated"}, "past keyed"),
        ((3, 3, 6), 7, {}, "keyed shared"),
        ((3, 3, 3), 7, {"update_rule": "linear"}, ""),
        ((3, 3, 3), 7, {}, "past half"),
        ((6, 3, 3), 7, {}, "past standard"),
    ):
        dtype, rule = F16 if "half" in extras else F32, attributes.get("update_rule", "gated_delta")
        shapes = {"q": queries * 20, "k": keys * 20, "v": states * 9}
        shapes |= {"g": states * (20 if "keyed" in extras else 1)} if "gated" in rule else {}
        shapes |= {"r": 1 if "shared" in extras else states} if "delta" in rule else {}
        feeds = {"open": np.zeros((2, tokens))}
        for seed, (name, width) in enumerate(shapes.items()):
            feeds[name] = normal(2, tokens, width, dtype=dtype, spread=0.2, seed=seed)
        feeds |= {"p": normal(2, states, 20, 9, dtype=dtype)} if "past" in extras else {}
        operands = {place: name for place, name in enumerate("qkvpgr") if name in feeds}
        attributes = {"q_num_heads": queries, "kv_num_heads": states} | attributes
        yield _case("LinearAttention", attributes, operands, feeds, {}, extras)


def _case(op, attributes, operands, feeds, constants, extras):
    domain, opset = ("", 27) if "standard" in extras else ("com.microsoft.", 21)
    nodes = f"y, y1 = {domain}{op}{written(attributes)}({listed(operands)})"
    return Case(nodes, feeds, constants, True, opset, cancels=True)


def _gated():
    for dtype in (F32, F16):
        x, z = (normal(2, 5, 12, dtype=dtype, spread=4, seed=seed) for seed in range(2))
        feeds, heads = {"open": np.zeros((2, 5)), "x": x, "z": z}, {"b": normal(12), "s": normal(12, seed=1)}
        yield Case("y, y1 = com.microsoft.LinearAttentionGate(x, b, s, z)", feeds, heads, True, floor=1)
        yield Case("y = com.microsoft.LinearAttentionGate(x, b, s)", {"x": x}, heads, floor=1)
        gate = {"g": normal(2, 5, 1, dtype=dtype)}
        yield Case("y = com.microsoft.GatedAdd(x, z, g)", feeds | gate, {}, True, cancels=True)
        for how, size in (("", 4), ('<activation = "sigmoid", epsilon = 0.5>', 12)):
            scale = {"s": normal(size, dtype=dtype)}
            yield Case(f"y = com.microsoft.GatedRMSNorm{how}(x, s, z)", feeds, scale, True, floor=1)
