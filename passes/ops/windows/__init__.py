"""Convolutions and pools, and the other ops that slide over or resample a signal or an image."""

from passes.ops.windows import convolutions, pools, resampling, spectra

RECORDS = (*convolutions.RECORDS, *pools.RECORDS, *resampling.RECORDS, *spectra.RECORDS)
