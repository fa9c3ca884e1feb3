"""Ops that give the same elements another shape or order, or repeat them."""

from collections.abc import Sequence

from passes.shapes import Expr
from passes.symbolic.expr import ONE
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import INT64
from workers.iree_backend.mlir.procedure import LARGEST_DIM
from workers.iree_backend.ops.layout.parts import strided_copy
from workers.iree_backend.ways.axes import by_axis, count_below, picked, read_axes
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsView, KernelSite, reshaped
from workers.iree_backend.ways.objections import by_data
from workers.iree_backend.ways.procedures import NodeWriter, Procedure
from workers.iree_backend.ways.rewrites import Operand, Replacement, Rewrite, RewriteSite


def _transposed(site: KernelSite) -> Term:
    return site.term(0).transposed(site.attribute("perm") or range(len(site.result_shape))[::-1])


def repeated(term: Term, shape: Sequence[Expr], counts: Sequence[Expr], *, in_turn: bool) -> Term:
    """Along each axis so many times: the whole `in_turn`, or else each element by itself."""

    def woven(times: Sequence[Expr]) -> list[Expr]:
        return [size for pair in zip(shape, times, strict=True) for size in pair[:: -1 if in_turn else 1]]

    spread = term.reshaped(woven([ONE] * len(shape))).broadcast(woven(counts))
    return spread.reshaped([size * count for size, count in zip(shape, counts, strict=True)])


def _flattened_first(site: RewriteSite) -> Replacement:
    """Where dynamic dims merge and static ones change too, IREE takes all but one of the former for 1."""
    before, after = site.dims(site[0]), site.dims(site.result)
    if before.count(None) < 2 or after.count(None) != 1 or 0 in after:
        raise UnfitError("no dynamic dims merge")
    flat = site.op("Flatten", site[0], axis=len(before) - before[::-1].index(None))
    return flat if site.dims(flat) == after else site.op("Reshape", flat, [size or -1 for size in after])


def _regrouped(site: RewriteSite) -> Replacement:
    """IREE moves blocks between depth and space only if the dims are static."""
    op, x, block = site.op, site[0], site.attribute("blocksize")
    if site.static(x) is not None:
        raise UnfitError("its dims are static")
    n, c, h, w = (site.size(x, axis) for axis in range(4))
    split: tuple[Operand, ...]
    side, channels_first = [block], site.attribute("mode", "DCR") == "CRD"
    if site.node.op_type == "DepthToSpace":
        c = op("Div", c, block * block)
        split = (n, c, side, side, h, w) if channels_first else (n, side, side, c, h, w)
        order = [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2]
        joined = (n, c, op("Mul", h, block), op("Mul", w, block))
    else:
        h, w = op("Div", h, block), op("Div", w, block)
        split, order = (n, c, h, side, w, side), [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4]
        joined = (n, op("Mul", c, block * block), h, w)
    blocks = op("Transpose", op("Reshape", x, op("Concat", *split, axis=0)), perm=order)
    return op("Reshape", blocks, op("Concat", *joined, axis=0))


def _reshape(w: NodeWriter) -> Array:
    x, target = w[0], w.integers(1)
    if not w.site.attribute("allowzero"):
        for size in target[len(x.shape) :]:
            w.require(~size.equals(0), "a 0 copies a dim that the input lacks")
        target[: len(x.shape)] = [
            size.equals(0).choose(old, size) for size, old in zip(target, x.shape, strict=False)
        ]
    wildcards = sum((size.equals(-1).to(INT64) for size in target), w.number(0))
    w.require(wildcards <= 1, "the target has more than one -1")
    stated = w.product(size.equals(-1).choose(1, size) for size in target)
    w.require(wildcards.equals(0) | (stated > 0), "a -1 beside a 0 could be any size")
    rest = x.count / stated.maximum(1)
    return w.reshaped(x, [size.equals(-1).choose(rest, size) for size in target])


def _squeeze(w: NodeWriter) -> Array:
    x = w[0]
    axes = read_axes(w, 1, len(x.shape))
    for axis in axes:
        w.require(picked(w, x.shape, axis).equals(1), "a dim that is not 1 cannot be dropped")
    is_dropped = by_axis(w, axes, [1] * len(axes), [0] * len(x.shape))
    places = [each.equals(1).choose(-1, at - count_below(w, axes, at)) for at, each in enumerate(is_dropped)]
    return w.reshaped(x, by_axis(w, places, x.shape, [1] * (len(x.shape) - len(axes))))


def _unsqueeze(w: NodeWriter) -> Array:
    rank = w.site.rank(w.site.result)
    axes = read_axes(w, 1, rank)
    kept = [picked(w, w[0].shape, at - count_below(w, axes, at)) for at in range(rank)]
    return w.reshaped(w[0], by_axis(w, axes, [1] * len(axes), kept))


def _expand(w: NodeWriter) -> Array:
    x, target = w[0], w.integers(1)
    rank = max(len(x.shape), len(target))
    old, new = ([w.number(1)] * (rank - len(sizes)) + list(sizes) for sizes in (x.shape, target))
    for have, want in zip(old, new, strict=True):
        w.require(have.equals(want) | have.equals(1) | want.equals(1), "the shapes do not broadcast")
    y = w.result([have.equals(1).choose(want, have) for have, want in zip(old, new, strict=True)])
    strides = [size.equals(1).choose(0, w.product(old[at + 1 :])) for at, size in enumerate(old)]
    return strided_copy(w, x, y, w.number(0), strides)


def _tile(w: NodeWriter) -> Array:
    x, repeats = w[0], w.integers(1)
    for count in repeats:
        w.require((count >= 0) & (count <= LARGEST_DIM), "a count is negative or too large")
    y = w.result([size * count for size, count in zip(x.shape, repeats, strict=True)])
    return w.filled(y, lambda *index: x[[at % size for at, size in zip(index, x.shape, strict=True)]])


ENTRIES = {
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), Entry(Rewrite(_regrouped), Iree())),
    "Expand": Entry(
        AsView(lambda site: site.term(0).broadcast(site.result_shape)),
        Iree(unless=by_data(1)),
        Procedure(_expand),
    ),
    "Flatten": Entry(AsView(reshaped), Iree(), takes_narrow_types=True),
    "Identity": Entry(AsView(reshaped), Iree(), takes_narrow_types=True),
    "Reshape": Entry(
        AsView(reshaped),
        Rewrite(_flattened_first, unless=by_data(1)),
        Iree(unless=by_data(1)),
        Procedure(_reshape),
        takes_narrow_types=True,
        takes_old_opsets=True,
    ),
    "Squeeze": Entry(AsView(reshaped), Iree(unless=by_data(1)), Procedure(_squeeze), takes_narrow_types=True),
    "Tile": Entry(
        AsView(lambda site: repeated(site.term(0), site.shape_of(0), site.integers(1), in_turn=True)),
        Iree(unless=by_data(1)),
        Procedure(_tile),
    ),
    "Transpose": Entry(AsView(_transposed), Iree(), takes_narrow_types=True),
    "Unsqueeze": Entry(
        AsView(reshaped), Iree(unless=by_data(1)), Procedure(_unsqueeze), takes_narrow_types=True
    ),
}
