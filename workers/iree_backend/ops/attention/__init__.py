"""Attention. Most forms become plain ops, in which `pattern` then finds what one kernel can compute."""

from workers.iree_backend.ops.attention import fused, grouped, rotary

ENTRIES = fused.ENTRIES | grouped.ENTRIES | rotary.ENTRIES
