"""Ops that read or write the elements that other operands pick."""

from passes.ops.indexing import picking, searching, slicing

RECORDS = (*picking.RECORDS, *searching.RECORDS, *slicing.RECORDS)
