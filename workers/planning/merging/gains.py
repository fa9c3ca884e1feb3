"""Finds the gains of the norm that makes a product's input, so that narrowing can leave them to the weights.

A norm's few large gains make most of the outliers. Any factors leave the product as it was, and code reads them
with its weights. So a wrong guess here costs a little accuracy at most, and the norm may lie in another cluster.
"""

import math

import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.ops import Trait, record_of

_MOST_STEPS = 8
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def gains_of(product: ir.Node, depth: int) -> ir.Value | None:
    """A constant with one element for each channel."""
    value = product.inputs[0]
    for _ in range(_MOST_STEPS):
        if value is None or (node := value.producer()) is None or not node.inputs:
            break
        vectors = [_vector(each, depth) for each in node.inputs]
        is_norm = node.op_type.endswith("Normalization") and value is node.outputs[0]
        if any(vectors) and (is_norm or node.op_type == "Mul"):
            return next(filter(None, vectors))
        is_bias = node.op_type == "Add" and any(vectors)
        if not (is_bias or record_of(node).has(Trait.PICKS | Trait.KEEPS_ORDER)):
            break
        value = node.inputs[is_bias and vectors[0] is not None]
    return None


def _vector(value: ir.Value | None, depth: int) -> ir.Value | None:
    if value is not None and (cast := value.producer()) is not None and cast.op_type == "Cast":
        value = cast.inputs[0]
    if value is None or (tensor := constant_of(value)) is None or tensor.dtype not in _FLOATS:
        return None
    dims = tensor.shape.numpy()
    return value if dims[-1:] == (math.prod(dims),) == (depth,) else None
