"""Ops that reduce or accumulate along some axes: sums and extremes, norms, and losses."""

from passes.ops.reductions import norms, totals

RECORDS = (*norms.RECORDS, *totals.RECORDS)
