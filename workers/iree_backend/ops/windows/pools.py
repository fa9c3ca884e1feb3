"""Pools. Without a kernel each is a Pad and a pool whose windows all lie inside: IREE misplaces or miscounts others."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.shapes import Expr
from passes.symbolic.expr import extremum, product
from workers.iree_backend.kernels.families.kernel import ceil
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.quantisation import BYTES
from workers.iree_backend.kernels.selection.sums import over_windows
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.elements import DOUBLE, FLOAT
from workers.iree_backend.ops.reductions.folds import mean_or_sum
from workers.iree_backend.ops.windows.geometries import of_pool
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

_LARGEST_NARROW_WINDOW = 1024
_COUNTING_SINCE = 19
QUANTISED = "farm.quantised"
"""Marks an AveragePool that stands for onnxruntime's quantised one."""


def _kernel(site: KernelSite) -> View:
    shape, x = of_pool(site), site.term(0)
    site.require_one_result()
    site.require_kernel_before(x)
    x = shape.source(x.cast(FLOAT) if x.dtype in BYTES else as_float(x))
    if site.node.op_type == "MaxPool":
        return site.computed(over_windows(site.planner, shape, "greatest", x))
    if (taps := _counted_taps(site, shape)) is None:
        return site.computed(over_windows(site.planner, shape, "sum", x, averages=True))
    return site.computed(over_windows(site.planner, shape, "sum", x) / Term("size", FLOAT, size=taps))


def _counted_taps(site: KernelSite, shape: Geometry) -> Expr | None:
    """What each sum of an average pool is divided by, or None if it is by the taps that are inside the input."""
    pads, is_same = site.attribute("pads", ()), site.attribute("auto_pad", "").startswith("SAME")
    if not site.attribute("count_include_pad"):
        return None
    if is_same or _divides_by_whole_window(site):
        return Expr.of(math.prod(shape.filters))
    if not any(pads):
        return None
    if site.attribute("ceil_mode") and any(slide.overhangs for slide in shape.slides):
        raise UnfitError("the last windows count their pads but not what lies past them")
    axes = zip(shape.slides, shape.filters, pads, pads[len(shape.slides) :], strict=False)
    return product(
        extremum("min", [ceil(slide.length + head + tail, slide.dilation), taps])
        for slide, taps, head, tail in axes
    )


@dataclass(frozen=True)
class _PooledAxis:
    """The windows along one axis. Each value has shape [1]."""

    length: ir.Value
    head: ir.Value
    tail: ir.Value
    count: ir.Value
    reach: ir.Value
    """How far the last window goes past the end. With `ceil_mode` that may be more than `tail`."""


def _per_axis(site: RewriteSite, name: str) -> list[int]:
    return list(site.attribute(name) or [1] * (site.rank(site[0]) - 2))


def _taps(site: RewriteSite) -> list[int]:
    """Without those past the pads of a static input that has one window. Some models pool all of it that way."""
    taps, pads = list(site.attribute("kernel_shape")), _stated_pads(site)
    if site.attribute("auto_pad", "").startswith("SAME") or _divides_by_whole_window(site):
        return taps
    sizes = zip(site.dims(site[0])[2:], site.dims(site.result)[2:], strict=True)
    for place, (length, count) in enumerate(sizes):
        if length and count == 1 and _per_axis(site, "dilations")[place] == 1:
            taps[place] = min(taps[place], length + pads[place] + pads[place + len(taps)])
    return taps


def _spans(site: RewriteSite) -> list[int]:
    sizes = zip(_taps(site), _per_axis(site, "dilations"), strict=True)
    return [(taps - 1) * step + 1 for taps, step in sizes]


def _stated_pads(site: RewriteSite) -> list[int]:
    stated = site.attribute("pads") if site.attribute("auto_pad", "NOTSET") == "NOTSET" else None
    return list(stated or [0] * 2 * (site.rank(site[0]) - 2))


def _axis(site: RewriteSite, place: int) -> _PooledAxis:
    """By onnxruntime's arithmetic, whose divisions round toward 0 as Div does."""
    op, length, mode = site.op, site.size(site[0], 2 + place), site.attribute("auto_pad", "NOTSET")
    span, stride, pads = _spans(site)[place], _per_axis(site, "strides")[place], _stated_pads(site)
    head, tail = (site.constant([pads[at]]) for at in (place, place + len(pads) // 2))
    if mode.startswith("SAME"):
        last = op("Div", op("Sub", length, 1), stride)
        total = op("Sub", op("Add", op("Mul", last, stride), span), length)
        head = op("Div", op("Add", total, int(mode == "SAME_LOWER")), 2)
        tail = op("Sub", total, head)
    else:
        room = op("Add", length, op("Sub", op("Add", head, tail), span))
        if site.attribute("ceil_mode"):  # The last window must start before the trailing pad.
            room = op("Min", op("Add", room, stride - 1), op("Add", length, op("Sub", head, 1)))
            last = op("Sub", op("Div", op("Add", room, stride), stride), 1)  # Here it rounds -1 / 2 down.
        else:
            last = op("Div", room, stride)
    end = op("Add", op("Mul", last, stride), span)
    return _PooledAxis(length, head, tail, op("Add", last, 1), op("Sub", end, op("Add", length, head)))


def _is_plain(site: RewriteSite, *, takes_even_pads: bool) -> bool:
    """Whether IREE gets the windows right as they are."""
    pads, spans = _stated_pads(site), _spans(site)
    heads, tails = pads[: len(spans)], pads[len(spans) :]
    windows = zip(site.dims(site[0])[2:], spans, _per_axis(site, "strides"), heads, strict=True)
    return (
        not site.attribute("auto_pad", "NOTSET").startswith("SAME")
        and not site.attribute("ceil_mode")
        and (heads == tails if takes_even_pads else not any(pads))
        # onnxruntime gives one result for an input that is a little shorter than the window.
        and all(stride == 1 or (length or 1) + 2 * pad >= span for length, span, stride, pad in windows)
    )


def _pooled(site: RewriteSite, kind: str, x: ir.Value, axes: list[_PooledAxis], filling: float) -> ir.Value:
    op = site.op
    if axes:
        tails = [op("Max", axis.reach, 0) for axis in axes]
        pads = op("Concat", [0, 0], *(axis.head for axis in axes), [0, 0], *tails, axis=0)
        x = op("Pad", x, pads, site.constant(filling, site.dtype(x)))
    steps = {name: site.attribute(name) for name in ("strides", "dilations") if site.attribute(name)}
    pooled = op(kind, x, kernel_shape=_taps(site), **steps)
    site.made.pop()  # It is in its last form, and must not be padded again.
    return pooled


def _axes(site: RewriteSite) -> list[_PooledAxis]:
    """Empty if no window passes an end."""
    places = range(0 if _is_plain(site, takes_even_pads=False) else site.rank(site[0]) - 2)
    return [_axis(site, place) for place in places]


def _max_pool(site: RewriteSite) -> Replacement:
    dtype = site.dtype(site[0])
    # A dilated window may miss the input altogether, and onnxruntime then gives the lowest finite number.
    has_infinity = dtype.is_floating_point() and max(_per_axis(site, "dilations")) == 1
    is_whole = _taps(site) == list(site.attribute("kernel_shape"))
    if has_infinity and is_whole and _is_plain(site, takes_even_pads=True) and len(site.node.outputs) == 1:
        raise UnfitError("IREE gets its windows right")
    x = site[0] if dtype.is_floating_point() else site.cast(site[0], FLOAT)
    least = -np.inf if has_infinity else float(dtype.min)
    return site.cast(_pooled(site, "MaxPool", x, _axes(site), least), dtype)


def _mean_of_windows(site: RewriteSite, x: ir.Value, axes: list[_PooledAxis]) -> ir.Value:
    """Each is divided by the whole number of taps."""
    is_long = site.has_doubles and math.prod(_taps(site)) > _LARGEST_NARROW_WINDOW
    wide = site.cast(x, DOUBLE) if is_long else x
    return site.cast(_pooled(site, "AveragePool", wide, axes, 0), site.dtype(x))


def _divides_by_whole_window(site: Site) -> bool:
    """Whether onnxruntime's average also counts the taps of a window that lie past the pads."""
    is_old = site.opset < _COUNTING_SINCE and not site.attribute("ceil_mode")
    return bool(site.attribute("count_include_pad")) and (is_old or QUANTISED in site.node.metadata_props)


def _average_pool(site: RewriteSite) -> Replacement:
    op, axes = site.op, _axes(site)
    y = _mean_of_windows(site, site.widened(site[0]), axes)
    for place, axis in enumerate([] if _divides_by_whole_window(site) else axes):
        taps, step = _taps(site)[place], _per_axis(site, "dilations")[place]
        starts = op("Sub", op("Mul", site.counting(axis.count), _per_axis(site, "strides")[place]), axis.head)
        if site.attribute("count_include_pad"):
            low, high = op("Neg", axis.head), op("Add", axis.length, axis.tail)
        else:
            low, high = site.constant([0]), axis.length
        before, within = (
            op("Min", op("Div", op("Add", op("Max", op("Sub", edge, starts), 0), step - 1), step), taps)
            for edge in (low, high)
        )
        counted = site.cast(op("Max", op("Sub", within, before), 1), site.dtype(y))
        y = op("Mul", y, site.along(op("Div", taps, counted), 2 + place, site.rank(y)))
    return site.cast(y, site.dtype(site[0]))


def _lp_pool(site: RewriteSite) -> Replacement:
    op, p = site.op, site.attribute("p", 2)
    powers = op("Pow", op("Abs", site.widened(site[0])), p)
    if site.node.op_type == "LpPool":
        total = op("Mul", _mean_of_windows(site, powers, _axes(site)), math.prod(_taps(site)))
    else:
        total = _over_the_image(site, "ReduceSum", powers)
    return site.cast(op("Pow", total, 1 / p), site.dtype(site[0]))


def _over_the_image(site: RewriteSite, kind: str, x: ir.Value) -> ir.Value:
    return site.reduce(kind, x, range(2, site.rank(x)))


def _refusal(site: Site) -> str | None:
    is_same = site.attribute("auto_pad", "").startswith("SAME")
    if is_same and max(site.attribute("dilations", [1])) > 1:
        return "onnxruntime pads a dilated pool otherwise than the standard does"
    if site.wants(1):
        return "IREE counts the indices of MaxPool from the start of each channel, not of the tensor"
    return None


ENTRIES = {
    "AveragePool": Entry(ByKernel(_kernel), Rewrite(_average_pool), Iree(), refusal=_refusal),
    "GlobalAveragePool": Entry(
        ByKernel(mean_or_sum), Rewrite(lambda site: _over_the_image(site, "ReduceMean", site[0]))
    ),
    "GlobalLpPool": Entry(Rewrite(_lp_pool)),
    "GlobalMaxPool": Entry(Rewrite(lambda site: _over_the_image(site, "ReduceMax", site[0]))),
    "LpPool": Entry(Rewrite(_lp_pool), refusal=_refusal),
    "MaxPool": Entry(ByKernel(_kernel), Rewrite(_max_pool), Iree(), refusal=_refusal),
}
