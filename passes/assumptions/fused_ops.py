"""What onnxruntime's own ops need in order to run: sizes that are equal, and indices that are in range."""

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from passes.assumptions.caches import shape_at
from passes.shapes import Expr, ShapeAnalysis
from passes.shapes.expr import extremum, product

Pairs = Iterator[tuple[Expr, Expr]]
_TABLES = {
    ("", "RoiAlign"): {2: 0},
    ("", "RotaryEmbedding"): {3: 1},
    ("com.microsoft", "EmbedLayerNormalization"): {0: 2, 1: 4, 8: 3},
    ("com.microsoft", "GroupQueryAttention"): {9: 7},
    ("com.microsoft", "RotaryEmbedding"): {1: 2},
}
"""The place of each table, by that of its indices."""


class _Operands:
    def __init__(self, node: ir.Node, shapes: ShapeAnalysis) -> None:
        self._node, self._shapes = node, shapes

    def __getitem__(self, place: int) -> tuple[Expr, ...]:
        return shape_at(self._node, place, self._shapes)

    def number(self, name: str) -> int:
        return self._node.attributes.get_int(name, 0)

    def fit(self, place: int, wanted: Sequence[Expr | int | None]) -> Pairs:
        """An operand's dims, from the first. None takes any size."""
        pairs = zip(self[place], wanted, strict=False)
        return ((dim, Expr.of(size)) for dim, size in pairs if size is not None)

    def fit_bias(self, place: int, wanted: Sequence[Expr | int | None]) -> Pairs:
        """Of attention's scores. It may serve every row of the batch, or every head."""
        stretches = [axis < 2 and dim.is_constant(1) for axis, dim in enumerate(self[place])]
        return self.fit(
            place, [None if free else size for size, free in zip(wanted, stretches, strict=False)]
        )


def picked_rows(node: ir.Node, shapes: ShapeAnalysis) -> dict[int, Expr]:
    """The places of the operands that pick rows of a table, each with the number of rows."""
    tables = _TABLES.get((node.domain, node.op_type), {}).items()
    present = ((place, table) for place, table in tables if any(node.inputs[place : place + 1]))
    return {place: shape[0] for place, table in present if (shape := shape_at(node, table, shapes))}


def equal_sizes(node: ir.Node, shapes: ShapeAnalysis) -> Pairs:
    rule = _RULES.get(node.op_type) if node.domain == "com.microsoft" else None
    return rule(_Operands(node, shapes), node, shapes) if rule else iter(())


def _grouped_attention(given: _Operands, node: ir.Node, shapes: ShapeAnalysis) -> Pairs:
    heads, groups = given.number("num_heads"), given.number("kv_num_heads")
    if len(given[0]) != 3 or heads < 1 or groups < 1:
        return
    batch, new, width = given[0]
    size = width // (heads if given[1] else heads + 2 * groups)
    for place in (1, 2):
        yield from given.fit(place, (batch, new, groups * size))
    yield from given.fit(3, (batch, groups, None, size))
    yield from given.fit(4, (batch, groups, *given[3][2:3], size))
    yield product(given[5]), batch
    yield from given.fit(8, given[7])
    yield from given.fit(9, (batch, new))
    total = shapes.info(node.inputs[6]).integers() if node.inputs[6] is not None else None
    yield from given.fit_bias(10, (batch, heads, new, total[0] if total else None))


def _masks(given: _Operands, mask: int, bias: int, scores: Sequence[Expr]) -> Pairs:
    batch, _, new, total = scores
    if len(given[mask]) == 1:  # Each row's end, and perhaps its start.
        yield (given[mask][0] - batch) * (given[mask][0] - 2 * batch), Expr.of(0)
    else:
        yield from given.fit(mask, (batch, total) if len(given[mask]) == 2 else (batch, new, total))
    yield from given.fit_bias(bias, scores)


def _attention(given: _Operands, node: ir.Node, _shapes: ShapeAnalysis) -> Pairs:
    mask, past, bias = (5, 8, 9) if node.op_type == "QAttention" else (3, 4, 5)
    if len(given[0]) != 3 or len(given[1]) != 2 or (heads := given.number("num_heads")) < 1:
        return
    batch, new, width = given[0]
    yield from given.fit(1, (width,))
    yield from given.fit(past, (2, batch, heads, None, given[1][1] // (3 * heads)))
    yield from _masks(given, mask, bias, (batch, Expr.of(heads), new, sum(given[past][3:4], new)))


def _multi_head_attention(given: _Operands, _node: ir.Node, _shapes: ShapeAnalysis) -> Pairs:
    if len(given[0]) != 3 or len(given[1]) not in (3, 4) or (heads := given.number("num_heads")) < 1:
        return
    (batch, new, width), length = given[0], given[1][-2]
    keys = (batch, length, width) if len(given[1]) == 3 else (batch, heads, length, width // heads)
    yield from given.fit(1, keys)
    yield from given.fit(2, keys[:-1])
    yield from given.fit(6, (batch, heads, None, width // heads))
    yield from given.fit(7, (*given[6][:3], given[2][-1] // heads if given[2] else None))
    yield from _masks(given, 4, 5, (batch, Expr.of(heads), new, sum(given[6][2:3], length)))


def _rotary(given: _Operands, _node: ir.Node, _shapes: ShapeAnalysis) -> Pairs:
    if len(given[0]) > 2:
        yield from given.fit(1, (given[0][0], given[0][-2]) if len(given[1]) == 2 else (1,))
    yield from given.fit(3, given[2])


def _embedding(given: _Operands, _node: ir.Node, _shapes: ShapeAnalysis) -> Pairs:
    for place in (1, 7):
        yield from given.fit(place, given[0])
    yield from given.fit_bias(8, given[0])
    if len(given[0]) == 2 and given[3] and not given[8]:
        yield extremum("min", [given[0][1], given[3][0]]), given[0][1]


def _packed_product(given: _Operands, _node: ir.Node, _shapes: ShapeAnalysis) -> Pairs:
    return ((dim, Expr.of(given.number("K"))) for dim in given[0][-1:])


_RULES: dict[str, Callable[[_Operands, ir.Node, ShapeAnalysis], Pairs]] = {
    **dict.fromkeys(("Attention", "QAttention"), _attention),
    "EmbedLayerNormalization": _embedding,
    "GroupQueryAttention": _grouped_attention,
    "MatMulNBits": _packed_product,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _rotary,
}
