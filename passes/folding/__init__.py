"""Rewrites that use the shape analysis. See docs/internals/passes.md."""

from passes.folding.fold import fold_shapes

__all__ = ["fold_shapes"]
