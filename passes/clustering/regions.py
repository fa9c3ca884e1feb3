"""The graphs that are cut: the main one, and the bodies of each control that is entered."""

from dataclasses import dataclass

import onnx_ir as ir

from passes.clustering.live import describe
from passes.graph.control import Turns, handed_on, is_idle, named_bodies, turns_of
from passes.graph.edges import is_read
from passes.shapes import ShapeAnalysis
from passes.symbolic.info import known_condition


@dataclass(frozen=True, eq=False)
class Region:
    graph: ir.Graph
    results: tuple[ir.Value, ...]
    """What is needed of it. They may be its inputs, or come from outside."""
    where: str = ""
    """Such as `the body of Loop "decode"`."""


def main_region(model: ir.Model) -> Region:
    return Region(model.graph, tuple(model.graph.outputs))


def regions_of(node: ir.Node, shapes: ShapeAnalysis) -> list[Region]:
    turns = needed_turns(node, shapes)
    regions = []
    for body, what in named_bodies(node).items():
        if turns is None:
            pairs = zip(body.outputs, node.outputs, strict=True)
            results = [result for result, output in pairs if is_read(output)]
        else:
            results = [*(each.following for each in turns.carried), *(each.row for each in turns.stacked)]
            results += [] if turns.goes_on is None else [turns.goes_on]
        regions.append(Region(body, tuple(map(handed_on, results)), f"{what} of {describe(node)}"))
    return regions


def needed_turns(node: ir.Node, shapes: ShapeAnalysis) -> Turns | None:
    """Without what nothing reads, and without a body's condition that always holds. None for an If."""
    if (turns := turns_of(node)) is None:
        return None
    if turns.goes_on is not None and (
        handed_on(turns.goes_on) is turns.body.inputs[1] or known_condition(shapes.info(turns.goes_on))
    ):
        turns = turns._replace(goes_on=None)
    return turns._replace(
        carried=[each for each in turns.carried if not is_idle(each)],
        stacked=[each for each in turns.stacked if is_read(each.whole)],
    )
