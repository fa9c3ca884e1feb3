"""LinearAttention, in which each token adds to a matrix for each head and then reads it, and its gates."""

from passes.ops.recurrent.states import linear_heads
from passes.shapes import Expr
from passes.symbolic.expr import ONE
from workers.iree_backend.kernels.families.states import LinearAttention
from workers.iree_backend.kernels.writing.terms import Term, apply, load
from workers.iree_backend.kernels.writing.views import View, static
from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, widened
from workers.iree_backend.ways.rewrites import Composite, Replacement, RewriteSite
from workers.iree_backend.ways.site import Site

_QUERIES, _KEYS, _VALUES, _PAST, _DECAY, _RATE = range(6)


def _kernel(site: KernelSite) -> list[View]:
    planner, (batch, tokens, _) = site.planner, site.result_shape
    heads = linear_heads(site.shapes.view(site.node))
    (keys, depth, _), present = static(heads.keys, heads.depth, heads.width), site.node.outputs[1]

    def in_heads(position: int, count: int, width: Expr) -> Term:
        """A gate may have one number for a whole head, or for all of them."""
        given = site.shape_of(position)[2]
        own = (ONE, ONE) if given == ONE else (Expr.of(count), given // count)
        apart = as_float(site.term(position)).reshaped((batch, tokens, *own))
        return apart.broadcast((batch, tokens, Expr.of(count), width))

    kernel = LinearAttention(
        cpu=planner.cpu,
        rows=batch * tokens * heads.results,
        columns=heads.width,
        batch=batch,
        tokens=tokens,
        past=planner.in_memory(site.term(_PAST), site.shape_of(_PAST)) if site.has(_PAST) else None,
        state=Term("state", site.knowledge.dtype(present)),
        queries=in_heads(_QUERIES, heads.queries, heads.depth),
        keys=in_heads(_KEYS, keys, heads.depth),
        values=in_heads(_VALUES, heads.states, heads.width),
        kept=apply("exp", in_heads(_DECAY, heads.states, heads.depth)) if heads.decays else None,
        rate=in_heads(_RATE, heads.states, heads.width) if heads.corrects else None,
        heads=(heads.queries, keys, heads.states),
        depth=depth,
    )
    y = load(planner.add(kernel, kernel.total, site.result_shape))
    state = planner.further(kernel.state, site.knowledge.shape(present))
    return [site.computed(y * (site.attribute("scale") or depth**-0.5)), state]


def _procedure(w: NodeWriter) -> list[Array]:
    """Each column of each state is a task of its own."""
    heads, (batch, tokens, _) = linear_heads(w.site.shapes.view(w.site.node)), w[0].shape
    (keys, depth, width), states = static(heads.keys, heads.depth, heads.width), heads.states
    shape, past, zero = (batch, states, depth, width), w.optional(_PAST), w.block.constant(0, FLOAT)
    y, present, state = (
        w.result([batch, tokens, heads.results * width]),
        w.result(shape, 1),
        w.scratch(FLOAT, *shape),
    )
    with w.kernel(batch * states * width, (tokens + 1) * depth) as task:
        sequence, head, column = w.unravelled(task, (batch, states, width))
        with w.loop(depth) as row:
            state[sequence, head, row, column] = past[sequence, head, row, column] if past else 0
        with w.loop(tokens) as token:

            def given(position: int, at: Index, among: int = 0) -> Value:
                """`among` is how many there would be if none were shared."""
                share = among // (w[position].dims[2] or 1) or 1
                return widened(w[position][sequence, token, at // share])

            key, recalled = head // (states // keys) * depth, w.variable(zero)
            with w.loop(depth) as row:
                old = state[sequence, head, row, column]
                if heads.decays:
                    old = old * functions.exp(given(_DECAY, head * depth + row, states * depth))
                state[sequence, head, row, column] = old
                recalled.add(old * given(_KEYS, key + row))
            news = given(_VALUES, head * width + column)
            news = (news - recalled.get()) * given(_RATE, head, states) if heads.corrects else news
            with w.loop(depth) as row:
                state[sequence, head, row, column] += news * given(_KEYS, key + row)
            with w.loop(heads.results // states) as member:
                own, total = head * (heads.results // states) + member, w.variable(zero)
                with w.loop(depth) as row:
                    query = given(_QUERIES, own // (heads.results // heads.queries) * depth + row)
                    total.add(state[sequence, head, row, column] * query)
                y[sequence, token, own * width + column] = total.get() * (
                    w.site.attribute("scale") or depth**-0.5
                )
        with w.loop(depth) as row:
            present[sequence, head, row, column] = state[sequence, head, row, column]
    return [y, present]


def _refusal(site: Site) -> str | None:
    return first_lacking(
        site,
        {
            "a head size that is not static": site.is_dynamic(_QUERIES, _KEYS, _VALUES, _DECAY, _RATE),
            "empty heads": 0 in site.dims_at(_VALUES)[2:],
            "further results": len(site.node.outputs) != 2,
        },
    )


def _gates(site: RewriteSite) -> Replacement:
    op, dtype = site.op, site.dtype(site[0])
    decay = op("Mul", op("Softplus", op("Add", site.widened(site[0]), site[1])), site[2])
    return site.cast(decay, dtype), op("Sigmoid", site[3]) if site.wants(1) else None


_ENTRY = Entry(ByKernel(_kernel), Procedure(_procedure), refusal=_refusal)
ENTRIES = {
    "LinearAttention": _ENTRY,
    "com.microsoft::LinearAttention": _ENTRY,
    "com.microsoft::LinearAttentionGate": Entry(Composite(_gates)),
}
