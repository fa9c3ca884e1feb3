"""Binding a model's named input dims to sizes."""

from collections.abc import Mapping

import onnx_ir as ir

from passes.shapes.binding import size_of_dim


def bind_dims(model: ir.Model, dims: Mapping[str, int]) -> None:
    """Gives input dims their sizes, by name. One named like "past + 1" is bound once its parts are."""
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([_bound(dim, dims) for dim in value.shape])


def _bound(dim: int | ir.SymbolicDim, dims: Mapping[str, int]) -> int | ir.SymbolicDim:
    size = None if isinstance(dim, int) or not dim.value else size_of_dim(dim.value, dims)
    return dim if size is None else size
