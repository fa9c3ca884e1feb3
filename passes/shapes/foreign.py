"""Ops that ONNX does not define, of which only the runtime knows the results' types."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

Runtime = Callable[[onnx.ModelProto], list[onnx.TypeProto] | None]
"""Gives the type of each of a model's outputs, or None if it refuses the model."""

_KEY = "farm.runtime"


def consult(model: ir.Model, runtime: Runtime) -> None:
    """From now on, analyses of the model ask `runtime` about such ops, and ignore their declared ranks."""
    model.meta[_KEY] = runtime


def runtime_of(model: ir.Model) -> Runtime | None:
    return model.meta.get(_KEY)
