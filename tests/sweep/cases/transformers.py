"""onnxruntime's own ops for attention and embeddings."""

import numpy as np

from tests.sweep.case import Case
from tests.sweep.cases.windows import written
from tests.sweep.values import F16, F32, I32, I64, U8, normal, whole_range


def cases():
    for family in (
        _grouped_attention,
        _attention,
        _multi_head_attention,
        _rotary,
        _multimodal_rotary,
        _embedding,
    ):
        yield from family()


def listed(operands):
    """Names by place."""
    return ", ".join(operands.get(place, '""') for place in range(max(operands) + 1))


def _grouped_attention():
    rotary, sliding = {"do_rotary": 1}, {"local_window_size": 4, "sliding_window_cache": 1}
    for (batch, new, past, total), lengths, attributes, extras in (
        ((2, 5, 0, 5), (5, 3), rotary, "packed open"),
        ((2, 5, 9, 5), (5, 2), {}, "open"),
        ((2, 5, None, 5), (4, 5), {"scale": 0.5}, ""),
        ((3, 1, 6, 7), (7, 2, 5), rotary, "packed open"),
        ((3, 1, 11, 7), (7, 1, 5), rotary | {"rotary_interleaved": 1}, "open"),
        ((1, 3, 7, 10), (10,), rotary | {"local_window_size": 4}, "open"),
        ((1, 3, 13, 10), (9,), {"softcap": 2.0, "local_window_size": 2}, "packed"),
        ((2, 7, 0, 7), (7, 3), {"local_window_size": 2}, "bias"),
        ((2, 7, 0, 7), (7, 3), {"local_window_size": 2, "softcap": 2.0}, ""),
        ((2, 7, 0, 7), (7, 3), {"local_window_size": 2}, "sink"),
        ((2, 7, 0, 7), (7, 3), {"local_window_size": 2}, "half"),
        ((2, 7, 0, 7), (7, 3), {"local_window_size": 2}, "data"),
        ((2, 7, 0, 7), (7, 3), {"local_window_size": 2, "smooth_softmax": 1}, "data"),
        ((2, 1, 6, 7), (7, 4), rotary, "positions"),
        ((2, 5, 0, 5), (5, 5), rotary, "positions"),
        ((2, 1, 6, 7), (7, 4), {}, "bias sink"),
        ((1, 3, 4, 7), (7,), {"smooth_softmax": 1}, "bias"),
        ((2, 1, 6, 7), (7, 4), rotary, "half"),
        ((2, 1, 6, 7), (7, 4), rotary, "data"),
        ((2, 1, 9, 7), (7, 4), {}, "data open"),
        ((3, 1, 6, 14), (14, 7, 2), rotary | sliding, "packed open"),
        ((2, 1, 4, 7), (7, 3), sliding, "sink"),
        ((2, 9, 6, 9), (9, 9), rotary | sliding, "open"),
        ((2, 5, 6, 5), (5, 5), rotary | sliding, "positions"),
        ((1, 3, 6, 11), (11,), rotary | sliding | {"softcap": 2.0}, "open"),
        ((1, 3, 6, 12), (8,), sliding, "half"),
        ((1, 3, 6, 11), (11,), sliding, "data"),
    ):
        dtype, widths = F16 if "half" in extras else F32, (256,) if "packed" in extras else (128, 64, 64)
        operands = dict(enumerate("qkv"[: len(widths)])) | {5: "n", 6: "t"}
        feeds = {"open": np.zeros((batch, new, past, total) if "open" in extras else ())}
        feeds |= {
            name: normal(batch, new, widths[at], dtype=dtype, seed=at)
            for at, name in enumerate("qkv"[: len(widths)])
        }
        feeds["n"], constants, nodes = np.array(lengths, I32) - 1, {}, ""
        if "data" in extras:
            feeds["t"] = I32.type(total)
        else:
            feeds["m"] = np.ones((batch, total), I32)
            nodes = "l = Shape<start = 1>(m)  t = Cast<to = 6>(l)  "
        if past is not None:
            operands |= {3: "pk", 4: "pv"}
            feeds |= {operands[at]: normal(batch, 2, past, 32, dtype=dtype, seed=at) for at in (3, 4)}
        if "do_rotary" in attributes:
            operands |= {7: "c", 8: "s"}
            constants |= {
                operands[at]: normal(20, 8 if new == 3 else 16, dtype=dtype, spread=0.5, seed=at)
                for at in (7, 8)
            }
        if "positions" in extras:
            operands[9], feeds["p"] = "p", np.arange(3, 3 + batch * new).reshape(batch, new)
        if "bias" in extras:
            operands[10], feeds["b"] = "b", normal(1, 4, new, total)
        if "sink" in extras:
            operands[11], constants["h"] = "h", normal(4, mean=2)
        how = written({"num_heads": 4, "kv_num_heads": 2} | attributes)
        nodes += f"y, y1, y2 = com.microsoft.GroupQueryAttention{how}({listed(operands)})"
        yield Case(nodes, feeds, constants, True, cancels=True)


def _mask(kind, new, total):
    """For a batch of 2."""
    return {
        "ends": np.array([total, 2], I32),
        "bounds": np.array([total, 4, 1, 2], I32),
        "keys": np.arange(2 * total, dtype=I32).reshape(2, total) % 3,
        "pairs": np.arange(2 * new * total, dtype=I32).reshape(2, new, total) % 3,
    }[kind]


def _attention():
    for mask, past, attributes, extras in (
        *((mask, None, {}, "open") for mask in (None, "ends", "bounds", "keys", "pairs")),
        *((mask, 3, {"unidirectional": 1}, "") for mask in (None, "ends", "keys", "pairs")),
        ("keys", None, {"mask_filter_value": -2.0, "scale": 0.5}, "bias"),
        ("keys", 3, {"mask_filter_value": -2.0, "unidirectional": 1}, "open"),
        (None, None, {"qkv_hidden_sizes": [12, 12, 24]}, "bias open"),
        ("ends", None, {}, "quantised"),
        ("keys", 3, {"unidirectional": 1}, "quantised open"),
    ):
        total, is_quantised = 5 + (past or 0), "quantised" in extras
        feeds = {
            "open": np.zeros((2, 5, past or 1, total) if "open" in extras else ()),
            "x": normal(2, 5, 16),
        }
        operands, constants = dict(enumerate("xwb")), {"w": normal(16, 48, spread=0.25), "b": normal(48)}
        if is_quantised:
            feeds["x"], constants["w"] = whole_range(2, 5, 16, dtype=U8), whole_range(16, 48, dtype=U8)
            operands |= {3: "xs", 4: "ws", 6: "xz", 7: "wz"}
            constants |= {"xs": F32.type(0.01), "ws": F32.type(0.004), "xz": U8.type(120), "wz": U8.type(131)}
        if mask:
            operands[5 if is_quantised else 3], feeds["m"] = "m", _mask(mask, 5, total)
        if past:
            operands[8 if is_quantised else 4], constants["p"] = "p", normal(2, 2, 4, past, 4)
        if "bias" in extras:
            operands[5], feeds["a"] = "a", normal(1, 4, 5, total)
        op = f"com.microsoft.{'Q' * is_quantised}Attention{written({'num_heads': 4} | attributes)}"
        yield Case(f"y{', y1' * bool(past)} = {op}({listed(operands)})", feeds, constants, True, cancels=True)


def _multi_head_attention():
    for new, keys, mask, past, attributes, extras in (
        *((5, 7, mask, None, {}, "open") for mask in (None, "ends", "bounds", "keys", "pairs")),
        (5, 5, "keys", 3, {"unidirectional": 1}, "open"),
        (4, 6, None, None, {"unidirectional": 1}, "open"),
        (1, 1, None, 6, {"unidirectional": 1, "scale": 0.3}, "bias"),
        (5, 5, None, None, {"unidirectional": 1}, "bias"),
        (5, 7, "keys", None, {"mask_filter_value": -3.0}, "heads"),
    ):
        total, shape = keys + (past or 0), (2, 4, keys, 6) if "heads" in extras else (2, keys, 24)
        feeds = {"open": np.zeros((2, new, keys, past or 1, total) if "open" in extras else ())}
        feeds |= {"q": normal(2, new, 24), "k": normal(*shape, seed=1), "v": normal(*shape, seed=2)}
        operands = dict(enumerate("qkvb"))
        if mask:
            operands[4], feeds["m"] = "m", _mask(mask, new, total)
        if "bias" in extras:
            operands[5], feeds["a"] = "a", normal(2, 1, new, total)
        if past:
            operands |= {6: "pk", 7: "pv"}
            feeds |= {operands[at]: normal(2, 4, past, 6, seed=at) for at in (6, 7)}
        op = f"com.microsoft.MultiHeadAttention{written({'num_heads': 4} | attributes)}"
        nodes = f"y{', y1, y2' * bool(past)} = {op}({listed(operands)})"
        yield Case(nodes, feeds, {"b": normal(72)}, True, cancels=True)


def _rotary():
    for shape, positions, pairs, attributes, dtype in (
        ((2, 5, 48), np.arange(10).reshape(2, 5), 8, {}, F32),
        ((2, 3, 5, 16), np.array([4]), 8, {"interleaved": 1}, F32),
        ((2, 5, 48), np.array([4]), 4, {"num_heads": 3, "rotary_embedding_dim": 8}, F32),
        ((2, 3, 5, 16), np.arange(10).reshape(2, 5)[::-1], 8, {}, F16),
    ):
        tables = {name: normal(11, pairs, spread=0.5, seed=at, dtype=dtype) for at, name in enumerate("cs")}
        feeds = {"open": np.zeros((2, 5)), "x": normal(*shape, dtype=dtype), "p": positions.astype(I64)}
        nodes = f"y = com.microsoft.RotaryEmbedding{written(attributes)}(x, p, c, s)"
        yield Case(nodes, feeds, tables, True, cancels=True)


def _multimodal_rotary():
    for shape, attributes, dtype in (
        ((2, 5, 48), {"num_heads": 3, "mrope_section": [4, 3, 1]}, F32),
        ((2, 4, 5, 16), {"mrope_section": [2, 2, 4], "mrope_layout": 1, "interleaved": 1}, F32),
        ((2, 5, 48), {"num_heads": 3, "mrope_section": [3, 2, 1], "mrope_layout": 1, "scale": 2.0}, F32),
        ((2, 5, 48), {"num_heads": 3, "mrope_section": [0, 8, 0]}, F16),
    ):
        pairs = sum(attributes["mrope_section"])
        tables = {name: normal(11, pairs, spread=0.5, seed=at, dtype=dtype) for at, name in enumerate("cs")}
        feeds = {"open": np.zeros((2, 5)), "x": normal(*shape, dtype=dtype)}
        feeds["p"] = np.arange(30).reshape(3, 2, 5) * 7 % 11
        how = written(attributes | ({"rotary_embedding_dim": 2 * pairs} if len(shape) == 3 else {}))
        yield Case(f"y = com.microsoft.MRotaryEmbedding{how}(x, p, c, s)", feeds, tables, True, cancels=True)


def _embedding():
    ids = np.arange(10, dtype=I32).reshape(2, 5)
    constants = {"w": normal(10, 8), "p": normal(6, 8, seed=1), "g": normal(8), "b": normal(8, seed=1)}
    for outputs, operands, feeds in (
        ("y, y1", "i, s, w, p, t, g, b, m", {"s": ids % 2, "m": ids % 3}),
        ("y, y1, y2", 'i, "", w, p, "", g, b, "", at', {"at": ids[:1, ::-1]}),
    ):
        own = constants | ({"t": normal(2, 8, seed=2)} if "s" in feeds else {})
        nodes = f"{outputs} = com.microsoft.EmbedLayerNormalization<epsilon = 1e-5>({operands})"
        yield Case(nodes, {"i": ids} | feeds, own, True, cancels=True)
