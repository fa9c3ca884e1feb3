"""Symbolic shapes, and the contents of small integer tensors, for ONNX graphs. See docs/internals/passes.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from passes.symbolic.answers import Facts, ShapeError, Unknown
from passes.symbolic.expr import Expr, Symbol

if TYPE_CHECKING:
    from passes.shapes.analysis import ShapeAnalysis
    from passes.shapes.annotation import annotate
    from passes.shapes.dims import bind_dims

__all__ = ["Expr", "Facts", "ShapeAnalysis", "ShapeError", "Symbol", "Unknown", "annotate", "bind_dims"]

# These pull in onnx_ir, which a program that only evaluates expressions should not wait for.
_LATE = {"ShapeAnalysis": "analysis", "annotate": "annotation", "bind_dims": "dims"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LATE[name]}"), name)
