"""Attention as one op, rotary positions, and the embedding that onnxruntime fuses with its norm."""

from passes.ops.attention import caches, positions, scoring

RECORDS = (*caches.RECORDS, *positions.RECORDS, *scoring.RECORDS)
