"""One record for each op that can be compiled. It says what a node of that op needs of its sizes and its indices.

The guards of a module and the inputs of the check both come from these records.
"""

from passes.ops import (
    attention,
    control,
    elementwise,
    indexing,
    layout,
    products,
    quantised,
    recurrent,
    reductions,
    windows,
)
from passes.ops.record import CONTRIB, Op, Operands

__all__ = ["OPS", "Operands"]

_FAMILIES = (
    *(attention, control, elementwise, indexing, layout),
    *(products, quantised, recurrent, reductions, windows),
)
OPS: dict[tuple[str, str], Op] = {
    (domain, name): record
    for family in _FAMILIES
    for domain, table in (("", family.STANDARD), (CONTRIB, getattr(family, "CONTRIBUTED", {})))
    for name, record in table.items()
}
"""By domain and name."""
