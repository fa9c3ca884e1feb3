"""How long an input must be for a graph to run at all."""

from collections.abc import Iterable

import onnx_ir as ir

from passes.ops.record.view import is_negative_at
from passes.shapes.analysis import ShapeAnalysis
from passes.symbolic.expr import Expr

_LONGEST_SEARCH = 4096


def least_sizes(nodes: Iterable[ir.Node], analysis: ShapeAnalysis) -> dict[Expr, int]:
    """Of the inputs' dims. The nodes must always run: onnxruntime refuses a Conv that no window fits."""
    convolutions = (node for node in nodes if node.op_type == "Conv" and not node.domain)
    shapes = (analysis.info(node.outputs[0]).shape or () for node in convolutions)
    least: dict[Expr, int] = {}
    for dim in dict.fromkeys(dim for shape in shapes for dim in shape[2:]):
        symbols = dim.symbols()
        if len(symbols) == 1 and symbols[0].source is not None and symbols[0].source.is_graph_input():
            symbol = Expr.of(symbols[0])
            size = least.get(symbol, 0)
            while size < _LONGEST_SEARCH and is_negative_at(dim - 1, str(symbol), size):
                least[symbol] = size = size + 1
    return least
