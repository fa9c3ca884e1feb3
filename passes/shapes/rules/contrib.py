"""onnxruntime's own ops, which its optimiser and quantiser write into models, and a few of ai.onnx.ml."""

from passes.shapes.broadcasting import broadcast
from passes.shapes.call import Call, Rule, UndecidedError, describe
from passes.shapes.rules import elementwise, layout, linear, spatial
from passes.shapes.rules.elementwise import like_first
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Result


def _skip_normalization(call: Call) -> list[Result]:
    statistic = Result(DT.FLOAT, [*call.shape()[:-1], 1])
    return [like_first(call), statistic, statistic, like_first(call)]


def _simplified_normalization(call: Call) -> Result:
    return like_first(call)._replace(dtype=call.dtype(1))


def _embed_normalization(call: Call) -> list[Result]:
    ids = call.shape(min_rank=2)
    embedded = Result(call.dtype(2), [*ids, call.shape(2, min_rank=2)[1]])
    return [embedded, Result(DT.INT32, ids[:1]), embedded]


def _bias_split_gelu(call: Call) -> Result:
    *leading, width = call.shape(min_rank=1)
    return Result(call.dtype(), [*leading, width // 2])


def _attention(call: Call) -> list[Result]:
    batch, length = call.shape(min_rank=3)[:2]
    quantised = call.op == "QAttention"
    widths = call.attr("qkv_hidden_sizes")
    dtype = call.dtype(2 if quantised else 0)
    output = Result(dtype, [batch, length, widths[-1] if widths else call.shape(1, min_rank=2)[1] // 3])
    if not call.has(past := 8 if quantised else 4):
        return [output, Result(dtype, [None] * 5)]
    present = list(call.shape(past, min_rank=5))
    if not call.attr("past_present_share_buffer", 0):
        present[3] += length
    return [output, Result(dtype, present)]


def _multi_head_attention(call: Call) -> list[Result]:
    query, heads = call.shape(min_rank=3), call.required("num_heads")
    width = query[2] if len(query) == 3 else query[2] * query[-1]
    if call.has(2):
        value = call.shape(2, min_rank=3)
        width = value[2] if len(value) == 3 else value[1] * value[3]
    length = None
    if call.has(1) and len(key := call.shape(1)) == 3 and not call.has(8):
        length = key[1] + call.shape(6, min_rank=4)[2] if call.has(6) else key[1]
    elif call.has(1) and len(key) == 4 and not call.has(6):
        length = key[2]
    key_size = query[2] // heads if len(query) == 3 else query[-1]
    return [
        Result(call.dtype(), [*query[:2], width]),
        Result(call.dtype(), [query[0], heads, length, key_size]),
        Result(call.dtype(), [query[0], heads, length, width // heads]),
    ]


def _group_query_attention(call: Call) -> list[Result]:
    batch, length, width = call.shape(min_rank=3)[:3]
    heads, groups = call.required("num_heads"), call.required("kv_num_heads")
    size = width // (heads if call.has(1) else heads + 2 * groups)
    # The cache is as long as the past one or as the total length, which is data, whichever is more.
    kept: Expr | None = length
    dtype, cached_size = call.dtype(), size
    if call.has(3):
        past, total = call.shape(3, min_rank=4), call.exprs(6)[0]
        kept = None if total is None else call.extremum("max", [past[2], total])
        kept = past[2] if call.attr("sliding_window_cache", 0) else kept
        dtype, cached_size = call.dtype(3), size if call.dtype(3) == dtype else past[3]
    if kept is None and len(call.node.outputs) > 1:
        kept = call.fresh(2, output=1)
    present = Result(dtype, [batch, groups, kept, cached_size])
    return [Result(call.dtype(), [batch, length, size * heads]), present, present]


def _matmul_packed(call: Call) -> Result:
    return Result(call.dtype(), [*call.shape(min_rank=1)[:-1], call.required("N")])


def _matmul_to_float(call: Call) -> Result:
    return Result(call.dtype(2), linear.matmul_shape(call.shape(0), call.shape(1)))


def _fused_matmul(call: Call) -> Result:
    sides = []
    for index, side in enumerate("AB"):
        shape = list(call.shape(index))
        if call.attr(f"transBatch{side}", 0) and len(shape) > 2:
            shape = [*shape[1:-1], shape[0], shape[-1]]
        if call.attr(f"trans{side}", 0):
            shape[-2:] = shape[-2:][::-1]
        sides.append(shape)
    return Result(call.dtype(), linear.matmul_shape(*sides))


def _quantised_gemm(call: Call) -> Result:
    return Result(call.dtype(8) if call.has(8) else DT.FLOAT, linear.gemm_shape(call, second=3))


def _quantised_binary(call: Call) -> Result:
    return Result(call.dtype(), broadcast([call.shape(0), call.shape(3)]))


def _quantised_where(call: Call) -> Result:
    return Result(call.dtype(1), broadcast([call.shape(0), call.shape(1), call.shape(4)]))


def _quantised_pool(call: Call) -> Result:
    data, channels_last = call.shape(min_rank=3), call.attr("channels_last", 0)
    if channels_last:
        data = (data[0], data[-1], *data[1:-1])
    shape: list[Expr | None] = [*data[:2], *[Expr.of(1)] * (len(data) - 2)]
    if call.op == "QLinearAveragePool":
        shape = spatial.pool_shape(call, data)
    return Result(call.dtype(), [shape[0], *shape[2:], shape[1]] if channels_last else shape)


def _quantised_concat(call: Call) -> Result | list[Result]:
    return layout.RULES["Concat"](
        Call(call.node, call.opset, call.attributes, call.inputs[2::3], call.symbols)
    )


def _gather_quantised(call: Call) -> Result:
    data = list(call.shape(min_rank=1))
    axis = call.axis(call.attr("gather_axis", 0), len(data))
    if call.dtype() == DT.UINT8:  # several elements are packed in each byte
        if axis != 0:
            raise UndecidedError(f"no rule covers the packing of {describe(call.node)}")
        data[-1] *= 8 // call.attr("bits", 4)
    return Result(call.dtype(2), [*data[:axis], *call.shape(1), *data[axis + 1 :]])


def _as_floats(call: Call) -> Result:
    return Result(DT.FLOAT, call.shape())


_SHAPE_KEEPING = (
    "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "BiasAdd", "BiasSoftmax", "RotaryEmbedding", "GroupNorm",
    "Trilu", "Inverse", "MoE", "QMoE", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax",
)  # fmt: skip

_MICROSOFT: dict[str, Rule] = {
    **dict.fromkeys(_SHAPE_KEEPING, like_first),
    "SkipLayerNormalization": _skip_normalization,
    "SkipSimplifiedLayerNormalization": _skip_normalization,
    "EmbedLayerNormalization": _embed_normalization,
    "BiasSplitGelu": _bias_split_gelu,
    "Attention": _attention,
    "QAttention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
    "MatMulNBits": _matmul_packed,
    "MatMulBnb4": _matmul_packed,
    "MatMulIntegerToFloat": _matmul_to_float,
    "DynamicQuantizeMatMul": _matmul_to_float,
    "FusedMatMul": _fused_matmul,
    "FusedGemm": linear.RULES["Gemm"],
    "FusedConv": spatial.RULES["Conv"],
    "GridSample": spatial.grid_sample,
    "DynamicQuantizeLSTM": linear.recurrent,
    "QuantizeLinear": elementwise.RULES["QuantizeLinear"],
    "DequantizeLinear": elementwise.RULES["DequantizeLinear"],
    "QGemm": _quantised_gemm,
    "QLinearAdd": _quantised_binary,
    "QLinearMul": _quantised_binary,
    "QLinearAveragePool": _quantised_pool,
    "QLinearGlobalAveragePool": _quantised_pool,
    "QLinearWhere": _quantised_where,
    "QLinearConcat": _quantised_concat,
    "GatherBlockQuantized": _gather_quantised,
}

RULES: dict[tuple[str, str], Rule] = {
    **{("com.microsoft", op): rule for op, rule in _MICROSOFT.items()},
    ("ai.onnx.ml", "Imputer"): like_first,
    ("ai.onnx.ml", "Normalizer"): _as_floats,
    ("ai.onnx.ml", "Scaler"): _as_floats,
    ("", "SimplifiedLayerNormalization"): _simplified_normalization,
}
