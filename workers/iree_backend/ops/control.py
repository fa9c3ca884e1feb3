"""Branches and loops. The nodes in their bodies have entries of their own."""

import onnx_ir as ir

from passes.graph.control import before_copies
from passes.graph.edges import constant_of
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.site import Site


def _has_a_condition(site: Site) -> str | None:
    body = site.node.attributes["body"].as_graph()
    first, again = site.optional(1), before_copies(body.outputs[0])
    if (first is None or _is_true(first)) and (again is body.inputs[1] or _is_true(again)):
        return None
    return "IREE ignores the condition of a Loop, and always runs it to its count"


def _is_true(value: ir.Value) -> bool:
    known = constant_of(before_copies(value))
    return known is not None and bool(known.numpy().all())


def _scan_refusal(site: Site) -> str | None:
    names = (f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions"))
    if stated := next((name for name in names if any(site.attribute(name, ()))), None):
        return f"IREE ignores the {stated} of Scan"
    states = len(site.node.inputs) - (site.attribute("num_scan_inputs") or 0)
    for place in range(len(site.node.inputs)):
        if site.is_dynamic(place, dims=slice(place >= states, None)):
            return "IREE takes a dynamic dim in the state or the rows of a Scan for 1"
    return None


ENTRIES = {
    "If": Entry(Iree()),
    "Loop": Entry(Iree(), refusal=_has_a_condition),
    "Scan": Entry(Iree(), refusal=_scan_refusal),
}
