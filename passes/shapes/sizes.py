"""How much memory a value takes."""

import math

import onnx_ir as ir

from passes.shapes import ShapeAnalysis, Unknown


def byte_size(value: ir.Value, shapes: ShapeAnalysis) -> int | None:
    """None if that depends on the inputs, or if the value is no tensor of numbers."""
    dtype, shape = shapes.dtype(value), shapes.shape(value)
    if isinstance(dtype, Unknown) or isinstance(shape, Unknown) or dtype == ir.DataType.STRING:
        return None
    dims = [dim.constant for dim in shape if dim.constant is not None]
    return math.ceil(math.prod(dims) * dtype.itemsize) if len(dims) == len(shape) else None
