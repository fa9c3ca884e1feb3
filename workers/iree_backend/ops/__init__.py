"""How each op is compiled. What the op is, whatever the compiler, is in its record in `passes.ops`.

An op has one `Entry`, at the end of the file that holds its code. `ways.entry` says how to read one.
"""

import onnx_ir as ir

from passes.ops import op_name
from workers.iree_backend.ops import (
    attention,
    control,
    elementwise,
    experts,
    indexing,
    layout,
    products,
    quantised,
    recurrent,
    reductions,
    windows,
)
from workers.iree_backend.ways.entry import Entry, own_entry
from workers.iree_backend.ways.generated import Iree

FAMILIES = (
    attention,
    control,
    elementwise,
    experts,
    indexing,
    layout,
    products,
    quantised,
    recurrent,
    reductions,
    windows,
)
ENTRIES: dict[str, Entry] = {op: entry for family in FAMILIES for op, entry in family.ENTRIES.items()}
_UNKNOWN = Entry(Iree())
"""The planner refuses an op that has no entry, but the function body of another op may hold one."""


def entry_of(node: ir.Node) -> Entry:
    return own_entry(node) or ENTRIES.get(op_name(node), _UNKNOWN)
