"""CausalConvWithState: a depthwise convolution whose state is the last few tokens of the call before."""

from passes.symbolic.expr import product
from workers.iree_backend.kernels.families.states import CausalConvolution
from workers.iree_backend.kernels.writing.terms import Term, apply, load
from workers.iree_backend.kernels.writing.views import View, static
from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, widened
from workers.iree_backend.ways.site import Site

_PAST = 3


def _kernel(site: KernelSite) -> list[View]:
    planner, shape, is_last = site.planner, site.result_shape, bool(site.attribute("channels_last"))
    order, state_shape = (0, 1, 2) if is_last else (0, 2, 1), site.knowledge.shape(site.node.outputs[1])
    flat = (*shape[:2], product(shape[2:]))
    batch, tokens, channels = (flat[axis] for axis in order)
    taps, rows = static(site.shape_of(1)[2], channels)[0], (batch, product(state_shape[1:]))
    kernel = CausalConvolution(
        cpu=planner.cpu,
        rows=batch * tokens,
        columns=channels,
        batch=batch,
        tokens=tokens,
        past=planner.in_memory(site.term(_PAST).reshaped(rows), rows) if site.has(_PAST) else None,
        state=Term("state", site.result_type),
        source=as_float(site.term(0)).reshaped(flat).transposed(order),
        weights=as_float(site.term(1)).reshaped([channels * taps]),
        taps=taps,
        dilation=site.attribute("dilation", 1),
        has_channels_last=is_last,
    )
    bias = as_float(site.along(2, 2, (batch, tokens, channels)))
    y = load(planner.add(kernel, kernel.total, (batch, tokens, channels)))
    present = planner.further(kernel.state, state_shape)
    y = (y + bias if site.has(2) else y).transposed(order).reshaped(shape)
    return [site.computed(y * apply("sigmoid", y) if _activates(site) else y), present]


def _procedure(w: NodeWriter) -> list[Array]:
    x, past, bias, taps = w[0], w.optional(_PAST), w.optional(2), w[1].shape[2]
    time, dilation = 1 if w.site.attribute("channels_last") else 2, w.site.attribute("dilation", 1)
    history, zero = (taps - 1) * dilation, w.block.constant(0, x.dtype)

    def signal(index: tuple[Value, ...], later: Value) -> Value:
        """Of the past and the new tokens in a row."""
        at = index[time] + later
        old, new = ([*index[:time], place, *index[time + 1 :]] for place in (at, at - history))
        earlier = w.guarded(at < history, lambda: past[old], zero) if past else zero
        return w.guarded(at >= history, lambda: x[new], earlier)

    def element(*index: Value) -> Value:
        channel = w.flat(index[2:], x.shape[2:]) if time == 1 else index[1]
        total = w.variable(widened(bias[channel]) if bias else w.block.constant(0, FLOAT))
        with w.loop(taps) as tap:
            total.add(widened(signal(index, tap * dilation)) * widened(w[1][channel, 0, tap]))
        y = total.get()
        return y / (functions.exp(-y) + 1) if _activates(w.site) else y

    present = w.result([*x.shape[:time], history, *x.shape[time + 1 :]], 1)
    return [
        w.filled(w.result(x.shape), element, cost=taps),
        w.filled(present, lambda *index: signal(index, x.shape[time])),
    ]


def _activates(site: Site) -> bool:
    return site.attribute("activation", "none") in ("silu", "swish")


def _refusal(site: Site) -> str | None:
    is_known = _activates(site) or site.attribute("activation", "none") == "none"
    return first_lacking(
        site, {"this activation": not is_known, "further results": len(site.node.outputs) != 2}
    )


_ENTRY = Entry(ByKernel(_kernel), Procedure(_procedure), refusal=_refusal)
ENTRIES = {"CausalConvWithState": _ENTRY, "com.microsoft::CausalConvWithState": _ENTRY}
