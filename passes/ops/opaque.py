"""A back end's own ops. An opaque one states the types and shapes of its results in its attributes."""

import onnx_ir as ir

from passes.ops.record.op import Op, like_first
from passes.ops.record.view import NodeView
from passes.ops.recurrent.cells import recurrence_shape
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Output

DOMAIN, OP = "farm.backend", "Opaque"
MARK = "mark"
"""The attribute of an opaque node that only allocates, by which relocation finds the allocation."""
RECURRENCE = "Recurrence"
"""The time steps of an RNN, GRU or LSTM, whose inputs are already projected."""
REQUIRE, KEEP, REPORT = "Require", "Keep", "Report"
"""Guards: a refusal of some sizes, indices that are moved into their range, and a list of what was out of range."""


def _opaque_shape(view: NodeView) -> list[Output]:
    """Each of `shapes` lists its dims between semicolons. They are over `d0`, `d1`..., the dims of the operands
    that `size_operands` and `size_axes` name."""
    places = zip(view.attribute("size_operands", ()), view.attribute("size_axes", ()), strict=True)
    sizes = {f"d{number}": view.shape(operand)[axis] for number, (operand, axis) in enumerate(places)}
    return [
        Output(ir.DataType(dtype), [Expr.parse(dim).substitute(sizes) for dim in shape.split(";") if dim])
        for dtype, shape in zip(view.required("dtypes"), view.required("shapes"), strict=True)
    ]


RECORDS = (
    Op(OP, _opaque_shape, domain=DOMAIN),
    Op(RECURRENCE, recurrence_shape, domain=DOMAIN),
    Op(f"{REQUIRE} {KEEP}", like_first, domain=DOMAIN),
    Op(REPORT, lambda _view: Output(DT.INT64, [4]), domain=DOMAIN),
)
