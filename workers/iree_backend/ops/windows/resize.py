"""Resize: a view if it only repeats elements, a kernel or gathers in its usual forms, and else a procedure."""

import itertools
import operator
from dataclasses import dataclass
from functools import reduce

import onnx_ir as ir

from passes.graph.edges import constant_of
from workers.iree_backend.kernels.writing.lookups import Lookup
from workers.iree_backend.kernels.writing.terms import Term, apply
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import BOOL, DOUBLE, FLOAT, INT64
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ops.layout.reshaping import repeated
from workers.iree_backend.ways.axes import around
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsView, ByKernel, KernelSite
from workers.iree_backend.ways.objections import in_old_opset
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, whole, working_type
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

_REPEATING = (
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
)
_PLAIN_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
# onnxruntime takes a coordinate within a millionth of the middle for a tie.
_ROUNDS_UP_ABOVE = {"ceil": 0, "floor": 1, "round_prefer_ceil": 0.499999, "round_prefer_floor": 0.500001}
_ROI, _SCALES, _SIZES = 1, 2, 3
_REACH = {"nearest": 0, "linear": 1, "cubic": 2}
"""Taps on each side of a point."""


def _repeated(site: KernelSite) -> Term:
    """To the nearest, by powers of two, where no rounding of a coordinate can choose another element."""
    rounding = (
        site.attribute("coordinate_transformation_mode", "half_pixel"),
        site.attribute("nearest_mode", "round_prefer_floor"),
    )
    if site.attribute("mode", "nearest") != "nearest" or rounding not in _REPEATING or site.attribute("axes"):
        raise UnfitError("it does not just repeat elements")
    before, scales = site.shape_of(0), constant_of(site[2]) if site.has(2) else None
    factors = [after // size for size, after in zip(before, site.result_shape, strict=True)]
    stated = scales.numpy().tolist() if scales is not None and scales.size else None
    if not all(each.constant in (1, 2, 4, 8) for each in factors) or stated not in (
        None,
        [f.constant for f in factors],
    ):
        raise UnfitError("its factors are not small powers of two")
    if (stated is None and not site.has(3)) or site.attribute(
        "keep_aspect_ratio_policy", "stretch"
    ) != "stretch":
        raise UnfitError("its factors are not known")
    return repeated(site.term(0), before, factors, in_turn=False).reshaped(site.result_shape)


def _kernel(site: KernelSite) -> View | Term:
    """Each element from its nearest ones, in the layout that the operand has."""
    before, after, scales = site.shape_of(0), site.result_shape, _stated_scales(site)
    moved = [
        axis
        for axis, scale in scales.items()
        if (before[axis] != after[axis] if scale is None else scale != 1)
    ]
    if not moved:
        return site.term(0)
    if site.result_type != FLOAT or site.term(0).is_constant:
        raise UnfitError("it is not of float32, or IREE can work it out at load")
    data = site.term(0).view or site.planner.compute(site.term(0), before)
    lookup = Lookup(data, moved, after)
    taps = [_taps(site, lookup, axis, scales[axis]) for axis in moved]
    shares = []
    for corner in itertools.product(*taps):
        element = lookup.element([offset for offset, _ in corner])
        shares.append(reduce(operator.mul, [*filter(None, (weight for _, weight in corner)), element]))
    return site.planner.compute(reduce(operator.add, shares), after, order=data.order())


def _taps(
    site: KernelSite, lookup: Lookup, axis: int, stated: float | None
) -> list[tuple[Term, Term | None]]:
    """Offsets with their weights. It rounds as `_sources` and `_sample` do."""
    old, new = (lookup.size(shape[axis]).cast(FLOAT) for shape in (site.shape_of(0), site.result_shape))
    at, scale = lookup.position(axis).cast(FLOAT), new / old if stated is None else stated
    source = {
        "asymmetric": at / scale,
        "align_corners": at * (old - 1) / apply("above", new - 1, 1),
        "half_pixel": (centred := (at + 0.5) / scale - 0.5),
        "pytorch_half_pixel": centred * apply("below", new - 1, 1),
    }[site.attribute("coordinate_transformation_mode", "half_pixel")]
    source = apply("below", apply("at_least", source, 0), old - 1)
    low, last = apply("math.floor", source), lookup.size(site.shape_of(0)[axis] - 1)
    first = low.cast(INT64)
    # A float32 may round a long axis' end upward.
    here, following = (lookup.offset(axis, apply("min", index, last)) for index in (first, first + 1))
    if site.attribute("mode", "nearest") == "nearest":
        bound = _ROUNDS_UP_ABOVE[site.attribute("nearest_mode", "round_prefer_floor")]
        return [(apply("select", apply("olt", bound, source - low, result=BOOL), following, here), None)]
    past = apply("select", apply("eq", here, following, result=BOOL), 0.5, source - low)
    return [(here, 1 - past), (following, past)]


def _stated_scales(site: Site) -> dict[int, float | None]:
    """For each axis that it may change. None where the node has sizes instead."""
    has_sizes = site.has(3) and site.dims(site[3]) != [0]
    scales = None if has_sizes else site.known(site[2])
    if not _is_plain_resize(site) or (site.comes_from_data(3) if has_sizes else scales is None):
        raise UnfitError("it is no plain form, or the data give its sizes")
    axes = (axis % site.rank(site[0]) for axis in site.attribute("axes", range(site.rank(site[0]))))
    return {axis: None if scales is None else float(scales[place]) for place, axis in enumerate(axes)}


def _by_gathers(site: RewriteSite) -> Replacement:
    """One axis after another, by gathering. IREE takes few ranks and modes, and ignores a stated scale."""
    op, x, scales = site.op, site[0], _stated_scales(site)
    coordinates = site.attribute("coordinate_transformation_mode", "half_pixel")
    before, after = site.symbolic(x), site.symbolic(site.result)
    for place, (axis, stated) in enumerate(scales.items()):
        if before[axis] == after[axis] if stated is None else stated == 1:
            continue
        old = site.cast(site.size(x, axis), FLOAT)
        if (static := after[axis].constant) is not None:
            count = site.constant([static])
        elif stated is None:
            count = op("Gather", site[3], [place])
        else:
            count = site.cast(op("Mul", old, stated), INT64)
        new = site.cast(count, FLOAT)
        scale = op("Div", new, old) if stated is None else site.constant(stated, FLOAT)
        at = site.cast(site.counting(count), FLOAT)
        x = _sample(site, x, axis, _sources(site, coordinates, at, scale, old, new), op("Sub", old, 1))
    return op("Identity", x)


def _is_plain_resize(site: Site) -> bool:
    """The other forms are a procedure."""
    return (
        site.attribute("mode") != "cubic"
        and site.attribute("coordinate_transformation_mode", "half_pixel") in _PLAIN_COORDINATES
        and not site.attribute("antialias")
        and site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    )


def _sources(
    site: RewriteSite, mode: str, at: ir.Value, scale: ir.Value, old: ir.Value, new: ir.Value
) -> ir.Value:
    """In float32 and in onnxruntime's order, since a coordinate may fall exactly between two elements."""
    op = site.op
    if mode == "asymmetric":
        return op("Div", at, scale)
    if mode == "align_corners":
        return op("Div", op("Mul", at, op("Sub", old, 1)), op("Max", op("Sub", new, 1), 1))
    centred = op("Sub", op("Div", op("Add", at, 0.5), scale), 0.5)
    return centred if mode == "half_pixel" else op("Mul", centred, op("Min", op("Sub", new, 1), 1))


def _sample(site: RewriteSite, x: ir.Value, axis: int, source: ir.Value, last: ir.Value) -> ir.Value:
    op = site.op
    source = op("Min", op("Max", source, 0), last)
    low = op("Floor", source)
    past = op("Sub", source, low)

    def take(whole: ir.Value) -> ir.Value:
        return op("Gather", x, site.cast(whole, INT64), axis=axis)

    if site.attribute("mode", "nearest") == "nearest":
        rounding = site.attribute("nearest_mode", "round_prefer_floor")
        return take(op("Where", op("Greater", past, _ROUNDS_UP_ABOVE[rounding]), op("Add", low, 1), low))
    high = op("Min", op("Add", low, 1), last)
    past = op("Where", op("Equal", low, high), 0.5, past)  # So that an infinity at the edge meets no 0.
    share = site.along(site.cast(past, site.dtype(x)), axis, site.rank(x))
    return op("Add", op("Mul", take(low), op("Sub", 1, share)), op("Mul", take(high), share))


@dataclass(frozen=True)
class _ResizedAxis:
    number: int
    place: int
    """Among the operands' elements."""
    old: Value
    new: Value
    taps: Value


def _by_taps(w: NodeWriter) -> Array:
    """One axis after another: a table of taps and their weights, then the sums."""
    x, site = w[0], w.site
    axes = [axis % len(x.shape) for axis in site.attribute("axes") or range(len(x.shape))]
    w.require(
        w[_SIZES if w.optional(_SIZES) else _SCALES].count.equals(len(axes)), "it needs one size per axis"
    )
    if _crops(w):
        w.require(w[_ROI].count.equals(2 * len(axes)), "the region needs two ends per axis")
    scales, plans = _planned(w, axes)
    sizes = {each.number: each.new for each in plans}
    y = w.result([sizes.get(axis, size) for axis, size in enumerate(x.shape)])
    w.require((x.count > 0) | y.count.equals(0), "an empty tensor cannot grow")
    if _mode(w) != "nearest" and len(x.shape) > 3:
        batch, first, *_, last = (old.equals(new) for old, new in zip(x.shape, y.shape, strict=True))
        keeps_channels = first | last if len(x.shape) == 4 else first
        w.require(batch & keeps_channels, "it does not interpolate between channels, or the items of a batch")
    # onnxruntime copies a tensor that keeps its shape, whatever the scales are.
    is_copy = w.product(each.old.equals(each.new).to(INT64) for each in plans).equals(1)
    moving = [each for each in plans if not _stays(w, each)] or plans[:1]
    for axis in reversed(moving):
        shape = [*x.shape[: axis.number], axis.new, *x.shape[axis.number + 1 :]]
        dtype = x.dtype if _mode(w) == "nearest" else working_type(x.dtype)
        x = _along(w, x, y if axis is moving[0] else w.scratch(dtype, *shape), axis, scales, is_copy)
    return y


def _mode(w: NodeWriter) -> str:
    return str(w.site.attribute("mode", "nearest"))


def _crops(w: NodeWriter) -> bool:
    return bool(w.site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize")


def _stays(w: NodeWriter, axis: _ResizedAxis) -> bool:
    """Whether its scale is known to be 1."""
    site = w.site
    if w.optional(_SIZES):
        is_same = site.symbolic(site[0])[axis.number] == site.symbolic(site.result)[axis.number]
        return is_same and site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    given = site.shapes.info(site[_SCALES]).elements
    return given is not None and given[axis.place] == 1.0


def _planned(w: NodeWriter, axes: list[int]) -> tuple[Array, list[_ResizedAxis]]:
    """The scales stay on the device, in float32 as onnxruntime has them."""
    old, scales = [w[0].shape[axis] for axis in axes], w.scratch(FLOAT, len(axes))
    policy, reach = w.site.attribute("keep_aspect_ratio_policy", "stretch"), _REACH[_mode(w)]
    widens = w.site.attribute("antialias")

    def compute() -> list[Value]:
        lengths = [size.to(FLOAT) for size in old]
        if w.optional(_SIZES):
            new = [w[_SIZES][place] for place in range(len(axes))]
            factors = [(a > 0).choose(b.to(FLOAT) / a, 1) for a, b in zip(lengths, new, strict=True)]
            if policy != "stretch":
                common = factors[0]
                for each in factors[1:]:
                    common = common.minimum(each) if policy == "not_larger" else common.maximum(each)
                factors = [common] * len(axes)
                new = [whole((common * length).apply("math.round")) for length in lengths]
        else:
            factors = [w[_SCALES][place] for place in range(len(axes))]
            new = [whole(factor * length) for factor, length in zip(factors, lengths, strict=True)]
        for place, factor in enumerate(factors):
            scales[place] = factor
        taps = [
            whole(((1 / each).maximum(1) * reach).apply("math.ceil")) * 2 + 1 for each in factors if widens
        ]
        return [*((factor > 0).choose(size, -1) for factor, size in zip(factors, new, strict=True)), *taps]

    found = w.computed(len(axes) * (2 if widens else 1), compute)
    for size in found[: len(axes)]:
        w.require(size >= 0, "each scale and size must be above 0")
    taps = found[len(axes) :] or [w.number(2 * reach or 1)] * len(axes)
    return scales, [_ResizedAxis(axis, at, old[at], found[at], taps[at]) for at, axis in enumerate(axes)]


def _source(w: NodeWriter, axis: _ResizedAxis, at: Value, scale: Value) -> Value:
    """In float32 and in onnxruntime's order, since a coordinate may fall exactly between two elements."""
    mode, old, new = (
        w.site.attribute("coordinate_transformation_mode"),
        axis.old.to(FLOAT),
        axis.new.to(FLOAT),
    )
    match mode:
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / (new - 1).maximum(1)
        case "pytorch_half_pixel":
            return (new > 1).choose((at + 0.5) / scale - 0.5, 0)
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "half_pixel_symmetric":
            wide = DOUBLE if w.site.has_doubles else FLOAT
            offset = old * 0.5 * (1 - new / (scale * old))
            return (offset.to(wide) + (at.to(wide) + 0.5) / scale.to(wide) - 0.5).to(FLOAT)
        case "tf_crop_and_resize":
            start, end = (w[_ROI][w[_ROI].count / 2 * side + axis.place].to(FLOAT) for side in (0, 1))
            spread = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
            return (new > 1).choose(spread, (start + end) * 0.5 * (old - 1))
    return (at + 0.5) / scale - 0.5


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' kernel."""
    x = abs(distance)
    near, far = (x * (a + 2) - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return (x < 1).choose(near, (x < 2).choose(far, 0))


def _along(w: NodeWriter, x: Array, y: Array, axis: _ResizedAxis, scales: Array, is_copy: Value) -> Array:
    """A point that takes the extrapolation value has no taps, and one that is copied has one."""
    site, mode, last = w.site, _mode(w), axis.old - 1
    counts, sources = w.scratch(INT64, axis.new), w.scratch(INT64, axis.new, axis.taps)
    weights = w.scratch(FLOAT, axis.new, axis.taps)
    with w.kernel(axis.new, axis.taps * 16) as point:
        scale = scales[axis.place]
        stays = scale.equals(1) | is_copy
        source = stays.choose(point.to(FLOAT), _source(w, axis, point.to(FLOAT), scale))
        is_outside = ((source < 0) | (source > last.to(FLOAT))) & _crops(w)
        counts[point] = is_outside.choose(0, stays.choose(1, axis.taps))
        if mode == "nearest":
            low = source.apply("math.floor")
            goes_up = source - low > _ROUNDS_UP_ABOVE[site.attribute("nearest_mode", "round_prefer_floor")]
            sources[point] = stays.choose(point, whole(low) + goes_up.to(INT64)).clamped(0, last)
        else:
            _weigh(w, axis, source, scale, point, sources, weights)
            with w.when(stays):
                sources[point, 0], weights[point, 0] = point.clamped(0, last), 1

    before, _, after = around(w, x.shape, axis.number)
    with w.kernel(before * axis.new, after * axis.taps) as row:
        point, image = row % axis.new, row / axis.new * axis.old
        with w.loop(after) as place:
            outside = w.block.constant(site.attribute("extrapolation_value", 0.0), FLOAT)

            def tap(number: Value | int) -> Value:
                return x[(image + sources[point, number]) * after + place]

            if mode == "nearest":
                y[row * after + place] = (counts[point] > 0).choose(tap(0), outside.to(x.dtype))
            else:
                total = w.variable((counts[point] > 0).choose(0, outside).to(working_type(x.dtype)))
                with w.loop(counts[point]) as number:
                    total.add(tap(number).to(total.like.dtype) * weights[point, number].to(total.like.dtype))
                y[row * after + place] = total.get()
    return y


def _weigh(
    w: NodeWriter,
    axis: _ResizedAxis,
    source: Value,
    scale: Value,
    point: Value,
    sources: Array,
    weights: Array,
) -> None:
    """A tap beyond an end reads the end, unless the node excludes it. The weights add up to 1."""
    site, reach, last = w.site, _REACH[_mode(w)], axis.old - 1
    narrowing = scale.minimum(1) if site.attribute("antialias") else scale.like(1)
    if reach == 1 and not site.attribute("antialias"):
        source = source.clamped(0, last.to(FLOAT))
    first = whole((source - reach / narrowing).apply("math.floor")) + 1
    total = w.variable(scale.like(0))
    with w.loop(axis.taps) as number:
        place = first + number
        distance = (place.to(FLOAT) - source) * narrowing
        if reach == 1:
            weight = (1 - abs(distance)).maximum(0)
        else:
            weight = cubic_weight(distance, site.attribute("cubic_coeff_a", -0.75))
        if site.attribute("exclude_outside"):
            weight = ((place < 0) | (place > last)).choose(0, weight)
        sources[point, number], weights[point, number] = place.clamped(0, last), weight
        total.add(weight)
    with w.loop(axis.taps) as number:
        weights[point, number] = weights[point, number] / total.get().equals(0).choose(1, total.get())


def _interpolates_integers(site: Site) -> str | None:
    is_exact = site.attribute("mode", "nearest") == "nearest" or site.dtype(site[0]).is_floating_point()
    return None if is_exact else "onnxruntime rounds a Resize that interpolates integers in several ways"


ENTRIES = {
    "Resize": Entry(
        AsView(_repeated),
        ByKernel(_kernel),
        Rewrite(_by_gathers),
        Procedure(_by_taps),
        refusal=_interpolates_integers,
    ),
    "Upsample": Entry(Iree(), refusal=in_old_opset),  # Upgrading the model makes a Resize of it.
}
