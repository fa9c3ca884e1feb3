"""How much memory a value takes."""

import math

import onnx_ir as ir

from passes.shapes import ShapeAnalysis, Unknown
from passes.symbolic.expr import product


def byte_size(value: ir.Value, shapes: ShapeAnalysis) -> int | None:
    """None if that depends on the inputs, or if the value is no tensor of numbers."""
    size = stated_bytes(value, shapes)
    return size if isinstance(size, int) else None


def stated_bytes(value: ir.Value, shapes: ShapeAnalysis) -> int | str | None:
    """A printed expression if it depends on the inputs. None if the value is no tensor of numbers."""
    dtype, shape = shapes.dtype(value), shapes.shape(value)
    if isinstance(dtype, Unknown) or isinstance(shape, Unknown) or dtype == ir.DataType.STRING:
        return None
    dims = [dim.constant for dim in shape if dim.constant is not None]
    if len(dims) == len(shape):
        return math.ceil(math.prod(dims) * dtype.itemsize)
    return str((product(shape) * dtype.bitwidth + 7) // 8)
