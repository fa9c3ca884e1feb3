"""Ops that read or write the elements that other operands pick."""

from workers.iree_backend.ops.indexing import filtering, picking

ENTRIES = filtering.ENTRIES | picking.ENTRIES
