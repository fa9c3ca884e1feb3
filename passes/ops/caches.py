"""The sizes of one call of a decoder, as GroupQueryAttention reads them, and what they must satisfy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from passes.ops.needs import Indices, Needs, any_of, at_most, below, equal, excess, fits, single, stretches
from passes.ops.record import CONTRIB, Operands
from passes.shapes import Expr
from passes.symbolic.expr import ZERO, extremum, product

if TYPE_CHECKING:
    from passes.shapes import ShapeAnalysis


@dataclass(frozen=True)
class Turn:
    batch: Expr
    new: Expr
    """How many tokens each row brings."""
    past: Expr
    """The length of the cache that is given, which may be a buffer with room to spare."""
    total: Expr | None
    """None if it is data, and does not follow from sizes."""
    positions: Expr | None
    """How many the rotary tables have."""


def window_stops_at_padding(node: ir.Node, dtype: ir.DataType) -> bool:
    """Whether a padding token sees the window of its row's last real token, and not a window of its own.

    onnxruntime has two CPU kernels, which differ in this. Only the one for the plainest form slides on.
    """
    has_sink = any(node.inputs[11:12]) or node.attributes.get_int("smooth_softmax", 0) == 1
    is_capped = bool(node.attributes.get_float("softcap", 0))
    return dtype != ir.DataType.FLOAT or has_sink or is_capped or len(node.outputs) < 3


def turn_of(node: ir.Node, shapes: "ShapeAnalysis") -> Turn | None:
    """None for any other op, and where a rank is not known."""
    given = Operands(node, shapes)
    if (node.domain, node.op_type) != (CONTRIB, "GroupQueryAttention") or not given.has(6):
        return None
    if len(given[0]) != 3 or (given.has(3) and len(given[3]) != 4):
        return None
    total = given.integers(6)
    return Turn(
        batch=given[0][0],
        new=given[0][1],
        past=given[3][2] if given.has(3) else ZERO,
        total=total[0] if total else None,
        positions=given[7][0] if given[7] and given.attribute("do_rotary") else None,
    )


def grouped_attention(given: Operands) -> Needs:
    if (turn := turn_of(given.node, given.shapes)) is None:
        raise ValueError("a rank is wrong")
    yield from _operands(given, turn, given.element(6))
    yield from _lengths(given, turn, given.element(6))


def _operands(given: Operands, turn: Turn, total: Expr) -> Needs:
    heads, groups = given.attribute("num_heads"), given.attribute("kv_num_heads")
    size = given[0][2] // (heads if given.has(1) else heads + 2 * groups)
    for place in (1, 2):
        yield from fits(given[place], (turn.batch, turn.new, groups * size))
    yield from fits(given[3], (turn.batch, groups, None, size))
    yield from fits(given[4], (turn.batch, groups, turn.past, size))
    yield from equal(product(given[5]), turn.batch)
    yield from single(given[6], "the total length")
    yield from fits(given[8], given[7])
    yield from fits(given[9], (turn.batch, turn.new))
    yield from stretches(given[10][:2], (turn.batch, Expr.of(heads)))
    yield from fits(given[10][2:], (turn.new, total))
    yield from fits(given[11], [heads])


def _lengths(given: Operands, turn: Turn, total: Expr) -> Needs:
    new, past, is_later = turn.new, turn.past, any_of([excess(total, turn.new)])
    yield from at_most(1, turn.batch * new, "it needs at least one new token")
    yield from at_most(new, total, "the total length must include the new tokens")
    rule = "the total length must be that of the cache and the new tokens, or fit in the cache"
    yield from equal(excess(total, past) * (past + new - total), 0, rule)
    rule = "after the first prompt, only a batch of 1 may bring several tokens"
    yield from equal(is_later * (new - 1) * (turn.batch - 1), 0, rule)
    room = extremum("max", [past, total])
    if turn.positions is not None:
        room = extremum("min", [room, turn.positions])
        yield from at_most(total, turn.positions, "the total length must fit the rotary tables")
        if given.has(9):
            yield from below(9, turn.positions)
            # A first prompt counts on from the very first of the positions.
            yield Indices(9, ((ZERO, turn.positions - (1 - is_later) * (new - 1)),), only_first=True)
    yield Indices(5, ((is_later * (new - 1), room),), "last position")
