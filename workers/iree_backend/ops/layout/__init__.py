"""Ops that move or make elements without computing with them.

Beside a kernel most move no data, because the kernel reads their operand through another view. Elsewhere IREE's own
code fuses with its neighbours, so a procedure takes only the nodes whose sizes, pads, steps or axes come from data.
"""

from workers.iree_backend.ops.layout import making, padding, parts, reshaping

ENTRIES = making.ENTRIES | padding.ENTRIES | reshaping.ENTRIES | parts.ENTRIES
