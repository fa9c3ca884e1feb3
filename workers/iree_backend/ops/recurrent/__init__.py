"""Ops that carry a state along a sequence."""

from workers.iree_backend.ops.recurrent import cells

ENTRIES = cells.ENTRIES
