"""Ops that read or write the elements that other operands pick."""

from workers.iree_backend.ops.indexing import picking, searching, slicing

ENTRIES = picking.ENTRIES | searching.ENTRIES | slicing.ENTRIES
