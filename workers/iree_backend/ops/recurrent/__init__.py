"""Ops that carry a state along a sequence."""

from workers.iree_backend.ops.recurrent import causal, cells, linear

ENTRIES = causal.ENTRIES | cells.ENTRIES | linear.ENTRIES
