"""Binding a model's named input dims to sizes."""

import re
from collections.abc import Mapping

import onnx_ir as ir

from passes.shapes.expr import Expr


def bind_dims(model: ir.Model, dims: Mapping[str, int]) -> None:
    """Gives input dims their sizes, by name. One named like "past + 1" is bound once its parts are."""
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([_bound(dim, dims) for dim in value.shape])


def _bound(dim: int | ir.SymbolicDim, dims: Mapping[str, int]) -> int | ir.SymbolicDim:
    if isinstance(dim, int) or not dim.value:
        return dim
    if dim.value in dims:
        return dims[dim.value]
    # The parts need not be identifiers, so they are replaced as text, the longest first.
    parts = "|".join(map(re.escape, sorted(dims, key=len, reverse=True)))
    text, count = re.subn(rf"(?<!\w)(?:{parts or '(?!)'})(?!\w)", lambda m: f"({dims[m[0]]})", dim.value)
    try:
        size = Expr.parse(text).constant if count else None
    except ValueError:  # a name, not a formula
        return dim
    return dim if size is None or size < 0 else size
