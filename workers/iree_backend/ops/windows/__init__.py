"""Ops that move along the axes of an image or a signal."""

from workers.iree_backend.ops.windows import convolutions, fourier, pools, resize, sampling

ENTRIES = convolutions.ENTRIES | fourier.ENTRIES | pools.ENTRIES | resize.ENTRIES | sampling.ENTRIES
