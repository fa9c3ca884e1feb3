"""Axes along which an op treats each position by itself, so that one position of its result needs only that one."""

from collections.abc import Mapping

from passes.ops.record.view import NodeView
from passes.symbolic.expr import ONE

Followed = Mapping[int, int] | None
"""For an axis of the result: by place, the axis of each operand that varies along it. None if positions mix."""


def aligned(view: NodeView, axis: int) -> Followed:
    """For operands that broadcast. One that only may be stretched gives no answer."""
    result, followed = view.result(), {}
    for place, shape in enumerate(view):
        own = axis + len(shape) - len(result)
        if own >= 0 and shape[own] != ONE:
            if shape[own] != result[axis]:
                return None
            followed[place] = own
    return followed


def before_its_axis(view: NodeView, axis: int) -> Followed:
    """For an op that mixes the positions from its attribute `axis` on, or some of those."""
    return aligned(view, axis) if axis < view.attribute("axis", -1) % len(view[0]) else None
