"""Attention over a decoder's cache: a kernel that appends to the cache, one that attends, and one that merges."""

from passes.ops.attention.caches import sliding_window, window_stops_at_padding
from passes.shapes import Expr
from passes.symbolic.expr import extremum, product
from workers.iree_backend.kernels.families.caching import Caching
from workers.iree_backend.kernels.families.decoding import Decoding, Merging
from workers.iree_backend.kernels.families.rotary import Rotary
from workers.iree_backend.kernels.families.turn import Turn
from workers.iree_backend.kernels.writing.terms import Term, apply, load, number
from workers.iree_backend.kernels.writing.views import UnfitError, View, static
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.ways.kernels import KernelSite, as_float

_PAST, _LASTS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINK = 3, 5, 6, 7, 8, 9, 10, 11
_ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "softcap", "smooth_softmax"),
    *("causal", "local_window_size", "do_rotary", "rotary_interleaved", "sliding_window_cache"),
}


def decoder_kernels(site: KernelSite) -> list[View]:
    others = [site.attribute(name) for name in site.node.attributes.keys() - _ATTRIBUTES]
    if any(site.node.inputs[_SINK + 1 :]) or len(site.node.outputs) > 3 or set(others) - {0, "NONE"}:
        raise UnfitError("it has an operand or an attribute that the kernels do not know")
    planner, (batch, new, hidden) = site.planner, site.result_shape
    heads, group = (
        site.attribute("kv_num_heads"),
        site.attribute("num_heads") // site.attribute("kv_num_heads"),
    )
    width, (total,) = static(hidden)[0] // (heads * group), site.integers(_TOTAL)
    past = tuple(_past(site, at, (batch, heads, width)) for at in (_PAST, _PAST + 1) if site.has(at))
    slides = sliding_window(site.node)
    room = extremum("max", [past[0].shape[2], 0 if slides else total]) if past else new
    turn = Turn(new, total, room, site.term(_LASTS).reshaped([batch]), slides)
    caching = Caching(
        cpu=planner.cpu,
        rows=batch * new * heads * group,
        columns=Expr.of(width),
        new=_new(site, heads, group, width),
        past=past,
        turn=turn,
        rotary=_rotary(site, width) if site.attribute("do_rotary") else None,
        batch=batch,
        heads=heads,
        group=group,
    )
    shape = [batch, Expr.of(heads), new * group, Expr.of(width)]
    queries = planner.add(caching, Term("total", FLOAT), shape)
    caches = [
        planner.further(Term("total", site.result_type), [*shape[:2], length, shape[3]])
        for length in (room, room, *[turn.staged_room] * 2 * bool(slides))
    ]
    keys, values = caches[-2:]
    products = Term("product", FLOAT)
    decoding = Decoding(
        cpu=planner.cpu,
        rows=caching.rows,
        columns=caching.columns,
        queries=queries,
        keys=as_float(load(keys)),
        values=as_float(load(values)),
        length=keys.shape[2],
        product=products,
        scores=_scores(site, products, heads, group, width),
        filler=None,
        total=Term("total", FLOAT),
        turn=turn,
        group=group,
        is_causal=bool(site.attribute("causal", 1)),
        window=window if (window := site.attribute("local_window_size", -1)) >= 0 else None,
        window_stops=window_stops_at_padding(site.node, site.result_type),
        for_a_step=list(zip(caches[2:], caches, strict=False)),
    )
    merging = Merging(
        cpu=planner.cpu,
        rows=caching.rows,
        columns=caching.columns,
        parts=planner.add(decoding, decoding.total, (caching.rows, decoding.shares, Expr.of(width + 2))),
        sink=_sink(site, Expr.of(heads * group)),
        total=Term("total", FLOAT),
    )
    return [site.computed(load(planner.add(merging, merging.total, site.result_shape))), *caches[:2]]


def _past(site: KernelSite, position: int, known: tuple[Expr, int, int]) -> View:
    term, shape = site.term(position), site.shape_of(position)
    if term.dtype != site.result_type or (*shape[:2], *shape[3:]) != (known[0], *map(Expr.of, known[1:])):
        raise UnfitError("the cache is quantised, or its sizes are not known to match")
    return site.planner.in_memory(term, shape)


def _new(site: KernelSite, heads: int, group: int, width: int) -> tuple[Term, Term, Term]:
    def part(position: int, first: int, count: int) -> Term:
        if site.shape_of(position)[:2] != site.result_shape[:2]:
            raise UnfitError("there are not as many keys as queries")
        term = as_float(site.term(position))
        term = term.mapped(lambda view: view.sliced(2, Expr.of(first * width), Expr.of(count * width)))
        return term.reshaped((*site.result_shape[:2], Expr.of(count), Expr.of(width)))

    if site.has(1):
        return part(0, 0, heads * group), part(1, 0, heads), part(2, 0, heads)
    return part(0, 0, heads * group), part(0, heads * group, heads), part(0, heads * (group + 1), heads)


def _rotary(site: KernelSite, width: int) -> Rotary:
    """Where an `If` chooses the tables, only a guard knows that they are equally long."""
    positions = extremum("min", [site.shape_of(table)[0] for table in (_COS, _SIN)])
    half = static(site.shape_of(_COS)[1])[0]
    if 2 * half > width or site.shape_of(_SIN)[1:] != site.shape_of(_COS)[1:]:
        raise UnfitError("the tables do not fit the heads")
    return Rotary(
        cos=as_float(site.term(_COS)),
        sin=as_float(site.term(_SIN)),
        shape=(positions, half),
        is_interleaved=bool(site.attribute("rotary_interleaved")),
        positions=site.term(_POSITIONS).broadcast(site.result_shape[:2]) if site.has(_POSITIONS) else None,
    )


def _scores(site: KernelSite, products: Term, heads: int, group: int, width: int) -> Term:
    scores: Term = products * (site.attribute("scale") or width**-0.5)
    if cap := site.attribute("softcap"):
        scores = apply("tanh", scores / cap) * cap
    if not site.has(_BIAS):
        return scores
    (batch, new, _), (total,) = site.result_shape, site.integers(_TOTAL)
    bias = as_float(site.term(_BIAS)).broadcast((batch, Expr.of(heads * group), new, total))
    apart = bias.reshaped((batch, Expr.of(heads), Expr.of(group), new, total)).transposed((0, 1, 3, 2, 4))
    return scores + apart.reshaped((batch, Expr.of(heads), new * group, total))


def _sink(site: KernelSite, heads: Expr) -> Term | None:
    if not site.has(_SINK):
        return number(0) if site.attribute("smooth_softmax") == 1 else None
    shape = (product(site.result_shape[:2]), heads)
    return as_float(site.term(_SINK)).broadcast(shape).reshaped([product(shape)])
