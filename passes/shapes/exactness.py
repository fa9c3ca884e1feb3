"""Whether an expression of sizes is the very number that a tensor of some type holds.

Expressions are exact integers, while int32 wraps and float32 rounds. Most are provably small enough. Of the
rest, the analysis follows only those that a compiler needs, and notes the limit up to which they hold.
"""

from dataclasses import dataclass

import onnx_ir as ir

from passes.ops import Op, Trait, record_of
from passes.ops.record.traits import NO_TRAITS
from passes.ops.record.view import NodeView
from passes.symbolic.bounds import LARGEST_DIM, interval
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT

_FARTHEST_USE = 24
"""Steps of shape arithmetic between a size and the op that it is for."""


@dataclass(frozen=True)
class Capacity:
    largest: int
    """It holds every integer up to this magnitude."""
    usual_dim: int
    """A limit that dims of this size would pass is not worth assuming."""
    needed_by: Trait
    """The ops for whose sizes a limit is worth assuming."""


CAPACITIES = {
    DT.BOOL: Capacity(2**63 - 1, 1, NO_TRAITS),
    DT.INT32: Capacity(2**31 - 1, 2**6, Trait.SIZED),
    DT.INT64: Capacity(2**63 - 1, 2**6, Trait.SIZED),
    DT.FLOAT: Capacity(2**24, 2**13, Trait.SIZED_BEFOREHAND),
    DT.DOUBLE: Capacity(2**53, 2**13, Trait.SIZED_BEFOREHAND),
}


def is_held_exactly(view: NodeView, expr: Expr, dtype: ir.DataType | None) -> bool:
    """For a number that this node computes. True may rest on a limit, which is then noted."""
    if dtype is None or (capacity := CAPACITIES.get(dtype)) is None:
        return False
    if expr.constant is not None:
        return -capacity.largest - dtype.is_integer() <= expr.constant <= capacity.largest
    if _magnitude(expr, LARGEST_DIM) <= capacity.largest:
        return True
    if _magnitude(expr, capacity.usual_dim) > capacity.largest:
        return False
    view.reusable = False  # The answer depends on the node's consumers.
    if not _is_needed(view.node, capacity.needed_by):
        return False
    is_from_data = any(each.source is not None and each.source.producer() for each in expr.symbols())
    if is_from_data and not record_of(view.node).has(Trait.RESIZES):
        # Folding would leave no node to test the limit.
        return False
    view.inferrer.symbols.limits.setdefault((expr, capacity.largest), view.node)
    return True


def _magnitude(expr: Expr, largest_dim: int) -> float:
    low, high = interval(expr, largest_dim)
    return max(-low, high)


def _is_needed(node: ir.Node, trait: Trait) -> bool:
    """Whether the node has the trait, or its result goes by shape arithmetic into a size of one that has."""
    if record_of(node).has(trait):
        return True
    front, seen = [node], {node}
    for _ in range(_FARTHEST_USE):
        uses = [use for each in front for value in each.outputs for use in value.uses()]
        if any(_is_size(record_of(user), place, trait) for user, place in uses):
            return True
        front = [
            user for user in {user for user, _ in uses} - seen if record_of(user).has(Trait.SHAPE_ARITHMETIC)
        ]
        seen.update(front)
    return False


def _is_size(record: Op, place: int, trait: Trait) -> bool:
    """The first operand of most such ops is their data."""
    return record.has(trait) and (place > 0 or 0 in (*record.deciding, *record.steering))
