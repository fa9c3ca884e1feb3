"""Ops that compute along whole axes."""

from workers.iree_backend.ops.reductions import folds, norms, ordering

ENTRIES = folds.ENTRIES | norms.ENTRIES | ordering.ENTRIES
