"""The sizes of one call of a decoder, as GroupQueryAttention reads them, and what they must satisfy."""

from dataclasses import dataclass

import onnx_ir as ir

from passes.shapes import Expr, ShapeAnalysis, Unknown
from passes.shapes.expr import extremum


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

    @property
    def is_later(self) -> Expr:
        """0 for a first prompt, and else 1."""
        assert self.total is not None
        return extremum("min", [extremum("max", [self.total - self.new, 0]), 1])

    def lengths(self) -> tuple[Expr, Expr]:
        """The least that `seqlens_k` may be, and the least that is too much."""
        if self.total is None:
            least, room = Expr.of(0), self.past + self.new
        else:
            least, room = self.is_later * (self.new - 1), extremum("max", [self.past, self.total])
        return least, room if self.positions is None else extremum("min", [room, self.positions])

    def demands(self) -> list[tuple[Expr, str]]:
        """Expressions that must be 0, each with the rule in words."""
        found = [(_excess(Expr.of(1), self.batch * self.new), "it needs at least one new token")]
        if self.total is not None:
            found += [
                (_excess(self.new, self.total), "the total length must include the new tokens"),
                (
                    _excess(self.total, self.past) * (self.past + self.new - self.total),
                    "the total length must be that of the cache and the new tokens, or fit in the cache",
                ),
                (
                    self.is_later * (self.new - 1) * (self.batch - 1),
                    "after the first prompt, only a batch of 1 may bring several tokens",
                ),
            ]
        if self.total is not None and self.positions is not None:
            found.append((_excess(self.total, self.positions), "the total length must fit the rotary tables"))
        return found


def window_stops_at_padding(node: ir.Node, dtype: ir.DataType) -> bool:
    """Whether a padding token sees the window of its row's last real token, and not a window of its own.

    onnxruntime has two CPU kernels, which differ in this. Only the one for the plainest form slides on.
    """
    has_sink = any(node.inputs[11:12]) or node.attributes.get_int("smooth_softmax", 0) == 1
    is_capped = bool(node.attributes.get_float("softcap", 0))
    return dtype != ir.DataType.FLOAT or has_sink or is_capped or len(node.outputs) < 3


def turn_of(node: ir.Node, shapes: ShapeAnalysis) -> Turn | None:
    """None for any other op, and where a rank is not known."""
    if (node.domain, node.op_type) != ("com.microsoft", "GroupQueryAttention") or len(node.inputs) < 7:
        return None
    query, past, table = (shape_at(node, place, shapes) for place in (0, 3, 7))
    if len(query) != 3 or node.inputs[6] is None or (node.inputs[3] is not None and len(past) != 4):
        return None
    if node.attributes.get_int("sliding_window_cache", 0) or any(node.inputs[16:]):
        return None  # These have rules of their own, and are left to onnxruntime.
    total, rotates = shapes.value(node.inputs[6]), node.attributes.get_int("do_rotary", 0)
    return Turn(
        batch=query[0],
        new=query[1],
        past=past[2] if past else Expr.of(0),
        total=None if isinstance(total, Unknown) or len(total) != 1 else total[0],
        positions=table[0] if table and rotates else None,
    )


def shape_at(node: ir.Node, place: int, shapes: ShapeAnalysis) -> tuple[Expr, ...]:
    """Empty if the operand is left out, or its rank is not known."""
    value = node.inputs[place] if place < len(node.inputs) else None
    shape = () if value is None else shapes.shape(value)
    return () if isinstance(shape, Unknown) else shape


def _excess(size: Expr, over: Expr) -> Expr:
    return extremum("max", [size - over, 0])
