"""Limits far above real use, past which a manifest is refused before it can use up time or memory."""

MAX_BYTES = 8 * 2**20
MAX_VALUES = 1_000_000
"""Holds three times: with aliases expanded, with the defaults in every job, and for all variants' dims."""
MAX_DEPTH = 32
MAX_JOBS = 10_000
MAX_VARIANTS_PER_JOB = 1_024
MAX_VARIANTS = 100_000
MAX_NAME_BYTES = 200
