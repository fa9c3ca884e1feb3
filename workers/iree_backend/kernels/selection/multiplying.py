"""Builds the kernels of one product: an algorithm, a tile, and the packing of its weights."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, extremum, product
from workers.iree_backend.kernels.cpus import FLOATS, Dot
from workers.iree_backend.kernels.families import winograd
from workers.iree_backend.kernels.families.bordering import FEW_CHANNELS, Border, Bordering
from workers.iree_backend.kernels.families.kernel import typical
from workers.iree_backend.kernels.families.packing import Packing, Panels
from workers.iree_backend.kernels.families.product import LEANINGS, Product
from workers.iree_backend.kernels.families.sliding import Slide
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.planner import KernelPlanner
from workers.iree_backend.kernels.writing.terms import Term, load, number
from workers.iree_backend.kernels.writing.views import Shape, View
from workers.iree_backend.mlir.elements import FLOAT

_SCHEMES = {"direct": None, "winograd-4x4": winograd.SMALL, "winograd-6x6": winograd.LARGE}
_WORTH_TRANSFORMING = 32
"""Channels. With fewer, the transforms cost more than the products that they save."""


@dataclass(frozen=True)
class Factors:
    """With the axes that a geometry gives them. The zero points are there if they have yet to be taken off."""

    dot: Dot
    x: Term
    weights: Term
    zero_points: tuple[Term, Term] | None = None


@dataclass(frozen=True)
class _Arrangement:
    """A product as its kernel sees it."""

    source: View
    slides: tuple[Slide, ...]
    groups: int
    filters: tuple[int, ...]
    depth: int
    columns: int
    has_pixels: bool


def multiplied(planner: KernelPlanner, shape: Geometry, operands: Factors) -> Term:
    """The sums, in the shape of the node's result."""
    dot = operands.dot
    is_transformable = dot == FLOATS and _is_transformable(shape)
    untuned = (
        "winograd-4x4"
        if is_transformable and min(shape.depth, shape.columns) >= _WORTH_TRANSFORMING
        else "direct"
    )
    best = Tile.best(planner.cpu, dot, shape.columns)
    tiles = {f"tile-{r}x{v}": replace(best, rows=r, vectors=v) for r, v in planner.cpu.tiles if v > 1}
    others = [name for name in _SCHEMES if is_transformable and name != untuned]
    others += [*(name for name, tile in tiles.items() if tile != best), *LEANINGS]
    with planner.tunable(_signature(shape, dot), others) as choice:
        tile = tiles.get(choice, best)
        if scheme := _SCHEMES.get(choice, _SCHEMES[untuned]):
            return load(shape.result(_by_transforms(planner, shape, operands, scheme, tile, choice)))
        layout = _simplified(
            _Arrangement(
                *_source(planner, shape, operands),
                shape.groups,
                shape.filters,
                shape.depth,
                shape.columns,
                sum(slide.places != ONE for slide in shape.slides) > 1,
            )
        )
        return load(shape.result(_product(planner, layout, operands, shape.result_shape[0], tile, choice)))


def _source(planner: KernelPlanner, shape: Geometry, operands: Factors) -> tuple[View, tuple[Slide, ...]]:
    """A product's input in memory. With few channels it gets its padding too, so that its taps form longer runs."""
    x, group, slides = operands.x, operands.dot.group, shape.slides
    is_shallow, is_padded = shape.depth <= FEW_CHANNELS, any(slide.overhangs for slide in slides)
    if not (
        is_shallow
        and shape.slides_plainly
        and shape.groups == 1
        and (is_padded or shape.products > shape.depth > 1)
    ):
        strided = group == 1 and is_shallow and not is_padded
        return planner.in_memory(x, shape.source_shape, strided=strided, own=shape.depth % group != 0), slides
    borders = [
        Border(
            -s.origin,
            s.length,
            extremum("max", [s.length - s.origin, (s.places - 1) * s.step + (s.taps - 1) * s.dilation + 1]),
        )
        for s in slides
    ]
    filler = operands.zero_points[0] if operands.zero_points else number(0, x.dtype)
    return bordered(planner, x, shape.source_shape, borders, filler), tuple(
        replace(slide, length=border.whole, origin=ZERO, overhangs=False)
        for slide, border in zip(slides, borders, strict=True)
    )


def bordered(
    planner: KernelPlanner,
    x: Term,
    shape: Shape,
    borders: Sequence[Border],
    filler: Term,
    mode: str = "constant",
) -> View:
    """`x` has the axes batch, one for each border, and channel."""
    whole = (shape[0], *(border.whole for border in borders), shape[-1])
    kernel = Bordering(
        cpu=planner.cpu,
        rows=product(whole[:-1]),
        columns=shape[-1],
        source=x,
        batch=shape[0],
        borders=tuple(borders),
        mode=mode,
        filler=filler,
    )
    return planner.add(kernel, Term("total", x.dtype), whole)


def packed(planner: KernelPlanner, panels: Panels, weights: Term, zero_point: Term | None = None) -> View:
    axes = [Expr.of(size) for size in (panels.groups, *panels.filters, panels.depth, panels.columns)]
    packing = Packing(
        cpu=planner.cpu,
        rows=ONE,
        columns=Expr.of(panels.total_length),
        panels=panels,
        weights=weights.reshaped(axes),
        zero_point=zero_point and zero_point.reshaped(axes),
    )
    return planner.add(packing, Term("total", panels.tile.dot.weights), [packing.columns])


def _signature(shape: Geometry, dot: Dot) -> str:
    """Equal for products that do the same work, whatever is fused into them and whatever their dims are called."""
    text = repr((dot, shape.batch, shape.slides, shape.groups, shape.depth, shape.columns))
    return hashlib.sha256(re.sub(r"\b(s|u|whole)\d+\b", "?", text).encode()).hexdigest()[:12]


def _simplified(layout: _Arrangement) -> _Arrangement:
    source, slides = layout.source, layout.slides
    if any(slide.overhangs for slide in slides):
        return layout
    if all(slide.taps == slide.step == 1 and slide.length == slide.places for slide in slides):
        rows = source.reshaped((product(source.shape[:-1]), source.shape[-1]))
        return replace(layout, source=rows, slides=(), filters=())
    place, channel = source.stride(-2), source.stride(-1 if layout.depth > 1 else -2)
    if layout.groups > 1 or slides[-1].dilation > 1 or channel is None or place != channel * layout.depth:
        return layout
    # The last axis' taps follow each other in memory, so they are one longer run of channels.
    depth = layout.depth * layout.filters[-1]
    return replace(
        layout,
        source=replace(source, axes=(*source.axes[:-1], ((Expr.of(depth), channel or ZERO),))),
        slides=(*slides[:-1], replace(slides[-1], taps=1)),
        filters=(*layout.filters[:-1], 1),
        depth=depth,
    )


def _product(
    planner: KernelPlanner, layout: _Arrangement, operands: Factors, rows: Expr, tile: Tile, leaning: str
) -> View:
    phases = tuple(slide.phases for slide in layout.slides)
    panels = Panels(
        tile, layout.groups, layout.filters, phases, layout.depth, layout.columns, bool(operands.zero_points)
    )
    columns, (x_zero, weights_zero) = (
        Expr.of(layout.groups * layout.columns),
        operands.zero_points or (None, None),
    )
    kernel = Product(
        cpu=planner.cpu,
        rows=rows,
        columns=columns,
        source=layout.source,
        slides=layout.slides,
        packed=packed(planner, panels, operands.weights, weights_zero),
        panels=panels,
        total=Term("total", tile.dot.total),
        zero_point=x_zero,
        has_pixels=layout.has_pixels,
        leaning=leaning,
    )
    return planner.add(kernel, kernel.total, (rows, columns))


def _is_transformable(shape: Geometry) -> bool:
    is_plain = all(slide.step == slide.dilation == 1 and slide.results is None for slide in shape.slides)
    is_large = math.prod(typical(slide.places) for slide in shape.slides) >= 36
    fits = shape.groups == 1 and max(shape.depth, shape.columns) <= winograd.MOST_CHANNELS
    return shape.filters == (3, 3) and is_plain and is_large and fits


def _by_transforms(
    planner: KernelPlanner,
    shape: Geometry,
    operands: Factors,
    scheme: winograd.Scheme,
    tile: Tile,
    leaning: str,
) -> View:
    """Each point of a patch is a group of one product."""
    points, patches = scheme.points**2, winograd.patches(shape.batch, shape.slides, scheme)
    axes = [Expr.of(size) for size in (points, shape.depth, shape.columns)]

    def share(y: int, x: int) -> Term:
        """What one tap of the filter adds to each point."""
        tap = operands.weights.mapped(lambda view: view.sliced(1, Expr.of(y), ONE).sliced(2, Expr.of(x), ONE))
        factors = tuple(down[y] * across[x] for down, across in itertools.product(scheme.weights, repeat=2))
        return tap.reshaped(axes[1:]).broadcast(axes) * Term("table", FLOAT, table=factors)

    first, *rest = itertools.starmap(share, itertools.product(range(3), repeat=2))
    weights, source = sum(rest, first), planner.in_memory(operands.x, shape.source_shape)
    common: dict[str, Any] = {
        "cpu": planner.cpu,
        "scheme": scheme,
        "source": source,
        "batch": shape.batch,
        "slides": shape.slides,
    }
    (rows, columns), total = shape.result_shape, Term("total", FLOAT)
    last: Callable[..., winograd.FromPoints] = winograd.FromPoints
    if panels := winograd.on_the_stack(
        Panels(tile, points, (), (), shape.depth, shape.columns, False), scheme
    ):
        last, products = partial(winograd.ThroughPoints, panels=panels), packed(planner, panels, weights)
    else:
        into = winograd.IntoPoints(rows=patches, columns=Expr.of(points * shape.depth), **common)
        inputs = planner.add(into, Term("total", FLOAT), (into.rows, into.columns))
        layout = _Arrangement(inputs, (), points, (), shape.depth, shape.columns, True)
        products = _product(planner, layout, replace(operands, weights=weights), patches, tile, leaning)
    back = last(
        rows=rows, columns=columns, products=products, weights=operands.weights, total=total, **common
    )
    return planner.add(back, total, shape.result_shape)
