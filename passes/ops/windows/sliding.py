"""The strides, dilations and pads that convolutions and pools share."""

from collections.abc import Sequence

from passes.ops.record.view import MisfitError, NodeView
from passes.symbolic.expr import Expr

SAME = ("SAME_UPPER", "SAME_LOWER")


def per_axis(view: NodeView, name: str, default: int, count: int) -> Sequence[int]:
    values: Sequence[int] = view.attribute(name) or [default] * count
    if len(values) != count or min(values, default=default) < default:
        raise MisfitError(f"{name} must be {count} numbers, each at least {default}")
    return values


def windows(
    view: NodeView, space: Sequence[Expr], kernel: Sequence[Expr | int]
) -> list[tuple[Expr, int, Expr, int, int]]:
    """For each axis: its length, the stride, the dilated window, and the pads before and after."""
    rank = len(space)
    if len(kernel) != rank:
        raise MisfitError(f"a window of {len(kernel)} dims cannot slide over {rank}")
    strides, dilations = (per_axis(view, name, 1, rank) for name in ("strides", "dilations"))
    pads = per_axis(view, "pads", 0, 2 * rank) if view.attribute("auto_pad") != "VALID" else [0] * 2 * rank
    return [
        (space[i], strides[i], (Expr.of(kernel[i]) - 1) * dilations[i] + 1, pads[i], pads[rank + i])
        for i in range(rank)
    ]
