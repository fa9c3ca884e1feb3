"""Writing the analysis's answers on a graph, for tools that read value_info."""

import onnx_ir as ir

from passes.graph.edges import all_values
from passes.shapes.analysis import ShapeAnalysis
from passes.symbolic.answers import Unknown


def annotate(model: ir.Model, analysis: ShapeAnalysis) -> None:
    """Sets the dtype and shape of every tensor, bodies included. A dim's name is its printed expression."""
    values = [value for value in all_values(model.graph) if value.name or value.producer() is None]
    for value, dtype, shape in [(v, analysis.dtype(v), analysis.shape(v)) for v in values]:
        if isinstance(dtype, Unknown):
            continue
        value.type = ir.TensorType(dtype)
        if isinstance(shape, Unknown):
            value.shape = None
        else:
            value.shape = ir.Shape([str(dim) if dim.constant is None else dim.constant for dim in shape])
