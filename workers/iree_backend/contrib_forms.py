"""The forms of onnxruntime's own ops that no rewrite covers."""

from collections.abc import Callable

import onnx_ir as ir

from passes.ops import Operands
from passes.shapes import ShapeAnalysis

Lacking = dict[str, object]
"""Features in words, each with whether the node has it."""


def unwritten_form(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    """Why `node` is one, or None. Its types and ranks must be known."""
    rule = _RULES.get(node.op_type) if node.domain == "com.microsoft" else None
    lacking = rule(node, shapes) if rule else {}
    return next((f"{node.op_type} is not compiled with {what}" for what, has in lacking.items() if has), None)


def _has(node: ir.Node, *places: int) -> bool:
    return any(place < len(node.inputs) and node.inputs[place] is not None for place in places)


def _gives(node: ir.Node, *places: int) -> bool:
    outputs = (node.outputs[place] for place in places if place < len(node.outputs))
    return any(output.uses() or output.is_graph_output() for output in outputs)


def _is_open(node: ir.Node, shapes: ShapeAnalysis, *places: int, dims: slice = slice(-1, None)) -> bool:
    return any(dim.constant is None for place in places for dim in Operands(node, shapes)[place][dims])


def _type_at(node: ir.Node, place: int, shapes: ShapeAnalysis) -> object:
    value = node.inputs[place] if place < len(node.inputs) else None
    return None if value is None else shapes.dtype(value)


def _grouped_attention(node: ir.Node, shapes: ShapeAnalysis) -> Lacking:
    new = [shape[1].constant for place in (0, 1) if len(shape := Operands(node, shapes)[place]) > 1]
    return {
        "a quantised cache": _type_at(node, 3, shapes) not in (None, _type_at(node, 0, shapes)),
        "norms of its own": _has(node, 14, 15),
        "query_seqlens": _has(node, 16),
        "its scores as an output": _gives(node, 3),
        "a head size that is not static": _is_open(node, shapes, 0, 1, 2, 7, 8),
        "more or fewer keys than queries": len(set(new)) > 1 and new[-1] is not None,
    }


def _attention(node: ir.Node, shapes: ShapeAnalysis) -> Lacking:
    mask, past = (5, 8) if node.op_type == "QAttention" else (3, 4)
    return {
        "a present cache but no past one": _gives(node, 1) and not _has(node, past),
        "a mask of four dims": len(Operands(node, shapes)[mask]) > 3,
        "no bias": not _has(node, 2),
        "results other than float32": shapes.dtype(node.outputs[0]) != ir.DataType.FLOAT,
        "weights whose shape is not static": _is_open(node, shapes, 1),
    }


def _multi_head_attention(node: ir.Node, shapes: ShapeAnalysis) -> Lacking:
    ranks = [len(Operands(node, shapes)[place]) for place in range(3)]
    return {
        "packed operands": ranks not in ([3, 3, 3], [3, 4, 4]),
        "keys in heads beside a cache": ranks[1] == 4 and (_has(node, 6) or _gives(node, 1, 2)),
        "a cache of a fixed length": _has(node, 8, 9),
        "half of a cache": _has(node, 6) != _has(node, 7) or (_has(node, 6) and len(node.outputs) < 3),
        "its scores as an output": _gives(node, 3),
        "results other than float32": shapes.dtype(node.outputs[0]) != ir.DataType.FLOAT,
        "a head size that is not static": _is_open(node, shapes, 0, 1, 2)
        or _is_open(node, shapes, 1, dims=slice(1, ranks[1] - 2)),
    }


def _rotary(node: ir.Node, shapes: ShapeAnalysis) -> Lacking:
    return {
        "a head size that is not static": _is_open(node, shapes, 0, 2, 3),
    }


def _packed_product(node: ir.Node, shapes: ShapeAnalysis) -> Lacking:
    return {
        "blocks that are out of order": _has(node, 4),
        "weights whose shape is not static": _is_open(node, shapes, 1, 2, 3, 4, 5, dims=slice(None)),
        "empty weights": any(dim.is_constant(0) for dim in Operands(node, shapes)[1]),
    }


def _packed_gather(node: ir.Node, shapes: ShapeAnalysis) -> Lacking:
    rank, bits = len(Operands(node, shapes)[0]), node.attributes.get_int("bits", 4)
    is_along_bytes = (node.attributes.get_int("quantize_axis", 1) + 1) % max(rank, 1) == 0
    return {
        "blocks across its packed bytes": bits < 8 and not (is_along_bytes and rank > 1),
        "a table whose shape is not static": _is_open(node, shapes, 0, 2, 3, dims=slice(None)),
    }


_RULES: dict[str, Callable[[ir.Node, ShapeAnalysis], Lacking]] = {
    **dict.fromkeys(("Attention", "QAttention"), _attention),
    "GatherBlockQuantized": _packed_gather,
    "GroupQueryAttention": _grouped_attention,
    "MatMulNBits": _packed_product,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _rotary,
}
