"""Orders a variant's clusters for a low peak of memory, and merges their own peaks into the variant's."""

from collections.abc import Sequence

import onnx_ir as ir

from passes.analyses import Allowances, Step, plan_memory
from passes.shapes.sizes import byte_size
from workers.messages.results import Spent
from workers.planning.placed import Entered, Placement, label
from workers.planning.plan import Peak
from workers.planning.prepare import VariantGraph

_LISTED_TENSORS = 10


def order_by_memory(
    prepared: VariantGraph, placed: Sequence[Placement], entered: Sequence[Entered], allowances: Allowances
) -> tuple[list[Placement], Peak]:
    """What a control takes from its bodies, or hands on, counts as live throughout."""
    graph = prepared.model.graph
    regions = [region for each in entered for region in each.regions]
    handed_on = [
        *(v for each in entered for v in each.node.outputs),
        *(v for r in regions for v in r.graph.inputs),
    ]
    values = [*graph.inputs, *handed_on, *(value for each in placed for value in each.use.outputs)]
    known = {_name(value): byte_size(value, prepared.shapes) for value in values}
    sizes = {name: size for name, size in known.items() if size is not None}
    outputs = [_name(value) for value in (*graph.outputs, *(v for r in regions for v in r.results))]
    estimates = [each.code.inferred.peak_bytes if each.code else 0 for each in placed]
    allocations = [each.code.allocated_bytes if each.code else 0 for each in placed]
    # Each change between the two runtimes costs time, so an order with fallback steps is kept as it is.
    pinned = bool(entered) or any(each.outside for each in placed)

    def steps(order: Sequence[int], peaks: Sequence[int | None], *, pinned: bool) -> list[Step]:
        listed = []
        for turn, place in enumerate(order):
            use = placed[place].use
            writes = tuple(map(_name, use.outputs))
            scratch = max((peaks[place] or 0) - sum(sizes.get(name, 0) for name in writes), 0)
            before, after = ((f"\0{turn - 1}",) if turn else (), (f"\0{turn}",)) if pinned else ((), ())
            listed.append(Step((*map(_name, use.inputs), *before), (*writes, *after), scratch))
        return listed

    estimate = plan_memory(steps(range(len(placed)), estimates, pinned=pinned), sizes, outputs, allowances)
    allocated = plan_memory(steps(estimate.order, allocations, pinned=True), sizes, outputs, allowances)
    live = {name: sizes[name] for name in estimate.live_at_peak} | _inside_at_peak(
        placed, estimate.live_at_peak
    )
    is_static = len(sizes) == len(known)
    peak = Peak(
        estimated_bytes=estimate.peak_bytes if is_static and None not in estimates else None,
        allocated_bytes=allocated.peak_bytes if is_static and None not in allocations else None,
        largest=tuple(sorted(live.items(), key=lambda item: -item[1])[:_LISTED_TENSORS]),
        spending=tuple(Spent(**vars(spending)) for spending in estimate.spending),
    )
    return [placed[place] for place in estimate.order], peak


def _inside_at_peak(placed: Sequence[Placement], live: Sequence[str]) -> dict[str, int]:
    """The tensors inside the cluster that runs at the peak: the last one whose results are live then."""
    names = set(live)
    for each in reversed(placed):
        if each.code and not names.isdisjoint(map(_name, each.use.outputs)):
            nodes = each.use.nodes
            inside = each.code.inferred.live_at_peak
            return {nodes[place].outputs[0].name or label(nodes[place]): size for place, size in inside}
    return {}


def _name(value: ir.Value) -> str:
    return value.name or ""
