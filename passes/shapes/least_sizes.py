"""How long an input must be for a graph to run at all. Many clamps in the dims of longer ones never act."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from passes.ops import op_name
from passes.ops.record.view import is_negative_at
from passes.ops.windows.sliding import SAME, windows
from passes.shapes.analysis import ShapeAnalysis
from passes.symbolic.atoms import Operation
from passes.symbolic.expr import Expr, extremum

_LONGEST_SEARCH = 4096


def learn_least_sizes(nodes: Sequence[ir.Node], analysis: ShapeAnalysis) -> None:
    """The nodes must always run: onnxruntime refuses a Conv that no window fits."""
    convolutions = [node for node in nodes if op_name(node) == "Conv"]
    while convolutions and _is_vague(nodes, analysis):
        spares = [
            dim - 1 for node in convolutions for dim in (analysis.info(node.outputs[0]).shape or ())[2:]
        ]
        if (least := _least(spares, analysis.least)) == analysis.least:
            return
        analysis.least = least
        analysis.reset()


def assume_that_pools_fit(nodes: Sequence[ir.Node], analysis: ShapeAnalysis) -> None:
    """Only if that explains some size. onnxruntime pools an input that is a little too short, and torch does not."""
    if not (unexplained := _unexplained(nodes, analysis)):
        return
    pools = [node for node in nodes if op_name(node) in ("AveragePool", "MaxPool")]
    known = analysis.least
    while (
        least := _least([room for node in pools for room in _rooms(node, analysis)], analysis.least)
    ) != analysis.least:
        analysis.least = least
        analysis.reset()
    if _unexplained(nodes, analysis) < unexplained:
        analysis.limits.update(
            {(extremum("max", [size - dim, 0]), 0): pools[0] for dim, size in least.items()}
        )
    elif least != known:
        analysis.least = known
        analysis.reset()


def _rooms(pool: ir.Node, analysis: ShapeAnalysis) -> Iterator[Expr]:
    """By how much each padded axis is longer than the window."""
    view = analysis.view(pool)
    if view.input(0).shape and view.attribute("auto_pad") not in SAME and not view.attribute("ceil_mode"):
        for length, _, window, before, after in windows(view, view[0][2:], view.required("kernel_shape")):
            yield length + before + after - window


def _least(spares: Sequence[Expr], known: dict[Expr, int]) -> dict[Expr, int]:
    """Of the inputs' dims, if none of `spares` may be negative."""
    least = dict(known)
    for spare in dict.fromkeys(spares):
        symbols = spare.symbols()
        if len(symbols) == 1 and (symbols[0].source is None or symbols[0].source.is_graph_input()):
            symbol = Expr.of(symbols[0])
            size = least.get(symbol, 0)
            while size < _LONGEST_SEARCH and is_negative_at(spare, str(symbol), size):
                least[symbol] = size = size + 1
    return least


def _dims(nodes: Sequence[ir.Node], analysis: ShapeAnalysis) -> set[Expr]:
    return {dim for node in nodes for dim in analysis.info(node.outputs[0]).shape or ()}


def _unexplained(nodes: Sequence[ir.Node], analysis: ShapeAnalysis) -> int:
    sources = {symbol: symbol.source for dim in _dims(nodes, analysis) for symbol in dim.symbols()}
    return sum(source is not None and not source.is_graph_input() for source in sources.values())


def _is_clamped(dim: Expr) -> bool:
    operations = (atom for monomial, _ in dim.terms for atom in monomial if isinstance(atom, Operation))
    return any(each.op != "//" or any(map(_is_clamped, each.args)) for each in operations)


def _is_vague(nodes: Sequence[ir.Node], analysis: ShapeAnalysis) -> bool:
    """Only such a graph is worth a second look."""
    return any(map(_is_clamped, _dims(nodes, analysis))) or analysis.has_data_dependent_sizes()
