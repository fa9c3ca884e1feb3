"""Gives the inputs that a variant pins their values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from farm_runtime.errors import UsageError, did_you_mean
from passes.graph.names import NamePool
from workers.planning.loading.constants import Weight
from workers.planning.protocol.given import JobBrief, PinValue

_PIN = "farm.pin"


@dataclass(frozen=True)
class Pin:
    value: bool | int | float
    is_default: bool


def pin_inputs(model: ir.Model, job: JobBrief, pins: Mapping[str, PinValue]) -> None:
    """Each stays an input, and its readers get a constant instead."""
    graph = model.graph
    # Before IR version 4, initializers had to be inputs too, yet could not be fed.
    inputs = {v.name or "": v for v in graph.inputs if model.ir_version >= 4 or not v.is_initializer()}
    for name, wanted in pins.items():
        where = f'{job.where(name)}: job "{job.name}"'.removeprefix(": ")
        if name not in inputs:
            raise UsageError(f'{where} has no input "{name}" to pin{did_you_mean(name, inputs)}')
        value = inputs[name]
        array = _array(value, wanted, f'{where} cannot pin "{name}"')
        is_default = _is_default(value, array)
        value.shape = ir.Shape(array.shape)
        value.meta[_PIN] = Pin(float(wanted) if array.dtype.kind == "f" else array.item(), is_default)
        own = NamePool.of_values(graph).take(f"{name}.pinned")
        constant = ir.Value(name=own, type=value.type, shape=value.shape, const_value=ir.tensor(array))
        graph.register_initializer(constant)
        for user, place in value.uses():
            user.replace_input_with(place, constant)


def pin_of(value: ir.Value) -> Pin | None:
    pin: Pin | None = value.meta.get(_PIN)
    return pin


def _is_default(value: ir.Value, array: NDArray[Any]) -> bool:
    default = value.const_value
    if default is None or default.size != 1:
        return False
    return (default.revealed() if isinstance(default, Weight) else default).tobytes() == array.tobytes()


def _array(value: ir.Value, wanted: float, head: str) -> NDArray[Any]:
    dtype = value.dtype.numpy() if isinstance(value.type, ir.TensorType) and value.dtype else None
    if dtype is None or dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        raise UsageError(f"{head}: it is no tensor of bools, integers or floats")
    if value.shape is None or any(isinstance(dim, int) and dim not in (1, -1) for dim in value.shape):
        raise UsageError(
            f"{head}: it must have one element, and its shape is {value.shape or 'not declared'}"
        )
    if dtype.kind == "f":
        fits = not isinstance(wanted, bool) and abs(wanted) <= float(np.finfo(dtype).max)
    elif dtype.kind == "b":
        fits = wanted in (0, 1)
    else:
        fits = wanted == int(wanted) and np.iinfo(dtype).min <= wanted <= np.iinfo(dtype).max
    if not fits:
        raise UsageError(f"{head} to {str(wanted).lower()}: its type is {dtype}")
    return np.full([1] * len(value.shape), wanted, dtype)
