"""Ops that carry a state along a sequence."""

from passes.ops.recurrent import cells, states

RECORDS = (*cells.RECORDS, *states.RECORDS)
