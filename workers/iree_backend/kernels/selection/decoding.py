"""onnxruntime's `GroupQueryAttention`: a kernel that appends to the cache, one that attends, and one that merges."""

from passes.ops.caches import window_stops_at_padding
from passes.shapes import Expr
from passes.symbolic.expr import extremum, product
from workers.iree_backend.kernels.families.caching import Caching, Rotary
from workers.iree_backend.kernels.families.decoding import Decoding, Merging
from workers.iree_backend.kernels.families.turn import Turn
from workers.iree_backend.kernels.selection.reading import Reading, Rule, as_float
from workers.iree_backend.kernels.writing.terms import FLOAT, Term, apply, load, number
from workers.iree_backend.kernels.writing.views import UnfitError, View, static

_PAST, _LASTS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINK = 3, 5, 6, 7, 8, 9, 10, 11
_ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "softcap", "smooth_softmax"),
    *("causal", "local_window_size", "do_rotary", "rotary_interleaved"),
}


def _grouped_attention(node: Reading) -> list[View]:
    others = [node.attribute(name) for name in node.node.attributes.keys() - _ATTRIBUTES]
    if any(node.node.inputs[_SINK + 1 :]) or len(node.node.outputs) > 3 or set(others) - {0, "NONE"}:
        raise UnfitError("it has an operand or an attribute that the kernels do not know")
    planner, (batch, new, hidden) = node.planner, node.shape
    heads, group = (
        node.attribute("kv_num_heads"),
        node.attribute("num_heads") // node.attribute("kv_num_heads"),
    )
    width, (total,) = static(hidden)[0] // (heads * group), node.integers(_TOTAL)
    past = tuple(_past(node, at, (batch, heads, width)) for at in (_PAST, _PAST + 1) if node.has(at))
    room = extremum("max", [past[0].shape[2], total]) if past else new
    turn = Turn(new, total, room, node.term(_LASTS).reshaped([batch]))
    caching = Caching(
        cpu=planner.cpu,
        rows=batch * new * heads * group,
        columns=Expr.of(width),
        new=_new(node, heads, group, width),
        past=past,
        turn=turn,
        rotary=_rotary(node, width) if node.attribute("do_rotary") else None,
        batch=batch,
        heads=heads,
        group=group,
    )
    shape = [batch, Expr.of(heads), new * group, Expr.of(width)]
    queries = planner.add(caching, Term("total", FLOAT), shape)
    keys, values = (
        planner.further(Term("total", node.dtype), [*shape[:2], room, shape[3]]) for _ in range(2)
    )
    products = Term("product", FLOAT)
    decoding = Decoding(
        cpu=planner.cpu,
        rows=caching.rows,
        columns=caching.columns,
        queries=queries,
        keys=as_float(load(keys)),
        values=as_float(load(values)),
        length=room,
        product=products,
        scores=_scores(node, products, heads, group, width),
        filler=None,
        total=Term("total", FLOAT),
        turn=turn,
        group=group,
        is_causal=bool(node.attribute("causal", 1)),
        window=window if (window := node.attribute("local_window_size", -1)) >= 0 else None,
        window_stops=window_stops_at_padding(node.node, node.dtype),
    )
    merging = Merging(
        cpu=planner.cpu,
        rows=caching.rows,
        columns=caching.columns,
        parts=planner.add(decoding, decoding.total, (caching.rows, decoding.shares, Expr.of(width + 2))),
        sink=_sink(node, Expr.of(heads * group)),
        total=Term("total", FLOAT),
    )
    return [node.computed(load(planner.add(merging, merging.total, node.shape))), keys, values]


def _past(node: Reading, position: int, known: tuple[Expr, int, int]) -> View:
    term, shape = node.term(position), node.shape_of(position)
    if term.dtype != node.dtype or (*shape[:2], *shape[3:]) != (known[0], *map(Expr.of, known[1:])):
        raise UnfitError("the cache is quantised, or its sizes are not known to match")
    return node.planner.in_memory(term, shape)


def _new(node: Reading, heads: int, group: int, width: int) -> tuple[Term, Term, Term]:
    def part(position: int, first: int, count: int) -> Term:
        if node.shape_of(position)[:2] != node.shape[:2]:
            raise UnfitError("there are not as many keys as queries")
        term = as_float(node.term(position))
        term = term.mapped(lambda view: view.sliced(2, Expr.of(first * width), Expr.of(count * width)))
        return term.reshaped((*node.shape[:2], Expr.of(count), Expr.of(width)))

    if node.has(1):
        return part(0, 0, heads * group), part(1, 0, heads), part(2, 0, heads)
    return part(0, 0, heads * group), part(0, heads * group, heads), part(0, heads * (group + 1), heads)


def _rotary(node: Reading, width: int) -> Rotary:
    positions, half = node.shape_of(_COS)[0], static(node.shape_of(_COS)[1])[0]
    if 2 * half > width or node.shape_of(_SIN) != node.shape_of(_COS):
        raise UnfitError("the tables do not fit the heads")
    return Rotary(
        cos=as_float(node.term(_COS)),
        sin=as_float(node.term(_SIN)),
        shape=(positions, half),
        is_interleaved=bool(node.attribute("rotary_interleaved")),
        positions=node.term(_POSITIONS).broadcast(node.shape[:2]) if node.has(_POSITIONS) else None,
    )


def _scores(node: Reading, products: Term, heads: int, group: int, width: int) -> Term:
    scores: Term = products * (node.attribute("scale") or width**-0.5)
    if cap := node.attribute("softcap"):
        scores = apply("tanh", scores / cap) * cap
    if not node.has(_BIAS):
        return scores
    (batch, new, _), (total,) = node.shape, node.integers(_TOTAL)
    bias = as_float(node.term(_BIAS)).broadcast((batch, Expr.of(heads * group), new, total))
    apart = bias.reshaped((batch, Expr.of(heads), Expr.of(group), new, total)).transposed((0, 1, 3, 2, 4))
    return scores + apart.reshaped((batch, Expr.of(heads), new * group, total))


def _sink(node: Reading, heads: Expr) -> Term | None:
    if not node.has(_SINK):
        return number(0) if node.attribute("smooth_softmax") == 1 else None
    shape = (product(node.shape[:2]), heads)
    return as_float(node.term(_SINK)).broadcast(shape).reshaped([product(shape)])


RULES: dict[str, Rule] = {"com.microsoft::GroupQueryAttention": _grouped_attention}
