"""Ops that the farm writes whole, as loops for any target, because IREE lacks them or trusts their operands."""

from passes.ops import opaque
from passes.shards.positions import op_name
from workers.iree_backend.formulas.procedures import (
    fourier,
    guarding,
    layout,
    recurrence,
    resizing,
    sampling,
    selection,
)
from workers.iree_backend.formulas.procedures.writer import Procedure
from workers.iree_backend.rewrites.deciding import DECIDING, is_decided_by_data
from workers.iree_backend.rewrites.site import Site

PROCEDURES: dict[str, Procedure] = {
    **fourier.PROCEDURES,
    **guarding.PROCEDURES,
    **layout.PROCEDURES,
    **sampling.PROCEDURES,
    **selection.PROCEDURES,
    "Resize": resizing.resize,
    f"{opaque.DOMAIN}::{opaque.RECURRENCE}": recurrence.recurrence,
}


def procedure_for(site: Site) -> Procedure | None:
    """IREE's own code fuses with its neighbours, so it is kept for the forms that it gets right."""
    op = op_name(site.node)
    return None if op in DECIDING and not is_decided_by_data(site) else PROCEDURES.get(op)
