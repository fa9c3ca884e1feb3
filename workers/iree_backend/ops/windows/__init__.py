"""Ops that move along the axes of an image or a signal."""

from workers.iree_backend.ops.windows import col2im, convolutions, fourier, pools, resize, sampling

ENTRIES = (
    col2im.ENTRIES
    | convolutions.ENTRIES
    | fourier.ENTRIES
    | pools.ENTRIES
    | resize.ENTRIES
    | sampling.ENTRIES
)
