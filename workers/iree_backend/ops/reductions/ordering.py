"""Ops that look for the largest or the smallest elements."""

import numpy as np

from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite


def _arg_extreme(site: RewriteSite) -> Replacement:
    """IREE misplaces the last of equal elements. As in onnxruntime, a NaN wins only in the first place."""
    op, x, kind = site.op, site[0], site.node.op_type
    axis, keepdims = site.attribute("axis", 0), site.attribute("keepdims", 1)
    is_float, takes_last = site.dtype(x).is_floating_point(), site.attribute("select_last_index")
    if not (is_float or takes_last):
        raise UnfitError("IREE finds the first of equal integers")
    places = site.positions(x, axis)
    if is_float:
        best = site.constant(np.inf if kind == "ArgMax" else -np.inf, site.dtype(x))
        x = op("Where", op("IsNaN", x), op("Where", op("Equal", places, 0), best, op("Neg", best)), x)
    if not takes_last:
        return op(kind, x, axis=axis, keepdims=keepdims)
    is_best = op("Equal", x, site.reduce(kind.replace("Arg", "Reduce"), x, [axis]))
    return site.reduce("ReduceMax", op("Where", is_best, places, 0), [axis], keepdims)


def _hardmax(site: RewriteSite) -> Replacement:
    op, x, axis = site.op, site[0], site.attribute("axis", -1)
    first = op("ArgMax", x, axis=axis, keepdims=1)
    return site.cast(op("Equal", first, site.positions(x, axis)), site.dtype(x))


ENTRIES = {
    **dict.fromkeys(("ArgMax", "ArgMin"), Entry(Rewrite(_arg_extreme), Iree())),
    "Hardmax": Entry(Rewrite(_hardmax)),
}
