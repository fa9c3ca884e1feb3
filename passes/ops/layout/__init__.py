"""Ops that move or make elements without computing with them.

Where the data supply a size, a pad, a step or an axis, the op's code tests that operand as it reads it.
"""

from passes.ops.layout import creation, joining, reshaping

RECORDS = (*creation.RECORDS, *joining.RECORDS, *reshaping.RECORDS)
