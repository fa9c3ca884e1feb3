"""Ops on integers that stand for real numbers."""

from workers.iree_backend.ops.quantised import blocks, contributed, standard

ENTRIES = blocks.ENTRIES | contributed.ENTRIES | standard.ENTRIES
