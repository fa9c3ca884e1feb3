"""Tells of each step of a variant: which nodes it holds and why, and which steps it waits for."""

from collections.abc import Sequence

import onnx_ir as ir

from passes.clustering import marks
from passes.graph.edges import operands
from passes.graph.search import sources_first
from passes.shapes import ShapeAnalysis, Unknown
from workers.planning.cutting.placed import Entered, Outside, PlacedStep, label
from workers.planning.plan import PlacedNode

_MOST_STEPS_REDUCED = 400
"""The reduction takes quadratic time, and nobody follows the edges of a larger drawing."""


def placed_nodes(placed: PlacedStep, shapes: ShapeAnalysis, where: str) -> tuple[PlacedNode, ...]:
    """`where` tells of the body that holds them."""
    if placed.part:
        cause = placed.part.split_because
        split = f"; cut from a larger cluster, because {cause.describe()}" if cause else ""
        return tuple(
            PlacedNode(
                name=label(node), op=node.op_type, why=node.metadata_props.get(marks.WHY, "") + split + where
            )
            for node in placed.use.nodes
        )
    outside = {each.node: each for each in placed.outside}
    return tuple(_fallback_node(outside[node], shapes) for node in placed.use.nodes)


def _fallback_node(outside: Outside, shapes: ShapeAnalysis) -> PlacedNode:
    return PlacedNode(
        name=label(outside.node),
        op=outside.node.op_type,
        why=outside.reason,
        is_cause=outside.is_refused
        and not any(_has_lost_its_rank(v, shapes) for v in operands(outside.node)),
        reproducer=outside.reproducer_name or None,
    )


def _has_lost_its_rank(value: ir.Value, shapes: ShapeAnalysis) -> bool:
    """Whatever reads such a value falls back, because of the node that made it."""
    return value.producer() is not None and isinstance(shapes.shape(value), Unknown)


def predecessors(items: Sequence[PlacedStep | Entered]) -> list[tuple[int, ...]]:
    """Of each step. A body's inputs come from its control's, and the control's outputs from the bodies' results."""
    placed = [each for each in items if isinstance(each, PlacedStep)]
    made_by = {value: number for number, each in enumerate(placed) for value in each.use.outputs}
    handed: dict[ir.Value, Sequence[ir.Value | None]] = {}
    for each in items:
        if isinstance(each, Entered):
            given = [value for region in each.regions for value in region.graph.inputs]
            results = [value for region in each.regions for value in region.results]
            handed |= dict.fromkeys(given, each.node.inputs) | dict.fromkeys(each.node.outputs, results)

    def makers(values: Sequence[ir.Value | None]) -> tuple[int, ...]:
        found = sources_first(filter(None, values), lambda value: filter(None, handed.get(value, ())))
        return tuple(sorted({made_by[value] for value in found if value in made_by}))

    return [makers(each.use.inputs) for each in placed]


def direct_predecessors(after: Sequence[tuple[int, ...]]) -> Sequence[tuple[int, ...]]:
    """Without the edges that a longer path implies, such as those from a mask to every layer."""
    if len(after) > _MOST_STEPS_REDUCED:
        return after
    # Not by networkx: nearly every model comes here, and its import would hold up the end of each cold build.
    indirect: dict[int, set[int]] = {}
    for step in sources_first(range(len(after)), after.__getitem__):
        indirect[step] = set().union(*(indirect[earlier].union(after[earlier]) for earlier in after[step]))
    return [tuple(sorted(set(earlier) - indirect[step])) for step, earlier in enumerate(after)]
