"""The kinds of arithmetic that compiled code may use. Manifests and reports name them, so this imports no numpy."""

from typing import Literal, get_args

Precision = Literal["exact", "bf16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
"""From fine to coarse."""
