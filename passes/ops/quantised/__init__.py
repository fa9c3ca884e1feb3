"""Ops on integers that stand for real numbers, with scales and zero points."""

from passes.ops.quantised import packed, scaled, sums

RECORDS = (*packed.RECORDS, *scaled.RECORDS, *sums.RECORDS)
