"""A back end's own ops. An opaque one states the types and shapes of its results in its attributes."""

import onnx_ir as ir

from passes.shapes.call import Call, Rule
from passes.shapes.expr import Expr
from passes.shapes.info import Result
from passes.shapes.rules.linear import recurrent

DOMAIN, OP = "farm.backend", "Opaque"
RECURRENCE = "Recurrence"
"""The time steps of an RNN, GRU or LSTM, whose inputs are already projected."""


def _opaque(call: Call) -> list[Result]:
    """Each of `shapes` lists its dims between semicolons. They are over `d0`, `d1`..., the dims of the operands
    that `size_operands` and `size_axes` name."""
    places = zip(call.attr("size_operands", ()), call.attr("size_axes", ()), strict=True)
    sizes = {f"d{number}": call.shape(operand)[axis] for number, (operand, axis) in enumerate(places)}
    return [
        Result(ir.DataType(dtype), [Expr.parse(dim).substitute(sizes) for dim in shape.split(";") if dim])
        for dtype, shape in zip(call.required("dtypes"), call.required("shapes"), strict=True)
    ]


RULES: dict[tuple[str, str], Rule] = {(DOMAIN, OP): _opaque, (DOMAIN, RECURRENCE): recurrent}
