"""A back end's own ops. An opaque one states the types and shapes of its results in its attributes."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from passes.shapes.call import Call, Rule
from passes.shapes.expr import Expr
from passes.shapes.info import Result
from passes.shapes.rules.elementwise import like_first
from passes.shapes.rules.linear import recurrent

DOMAIN, OP = "farm.backend", "Opaque"
RECURRENCE = "Recurrence"
"""The time steps of an RNN, GRU or LSTM, whose inputs are already projected."""
REQUIRE, KEEP, REPORT = "Require", "Keep", "Report"
"""Guards: a refusal of some sizes, indices that are moved into their range, and a list of what was out of range."""
FIRST_ELEMENT = -1
"""In place of the axis whose dim gives a guard one of its sizes."""


class Test(NamedTuple):
    """What a guard asks of the elements of one tensor, as in `Indices`. With no range, they must not be 0."""

    ranges: Sequence[Sequence[str]]
    exempt: int | None
    only_first: bool
    is_used: str
    """0 if the op that reads them gets none, and else 1."""


def _opaque(call: Call) -> list[Result]:
    """Each of `shapes` lists its dims between semicolons. They are over `d0`, `d1`..., the dims of the operands
    that `size_operands` and `size_axes` name."""
    places = zip(call.attr("size_operands", ()), call.attr("size_axes", ()), strict=True)
    sizes = {f"d{number}": call.shape(operand)[axis] for number, (operand, axis) in enumerate(places)}
    return [
        Result(ir.DataType(dtype), [Expr.parse(dim).substitute(sizes) for dim in shape.split(";") if dim])
        for dtype, shape in zip(call.required("dtypes"), call.required("shapes"), strict=True)
    ]


RULES: dict[tuple[str, str], Rule] = {
    (DOMAIN, OP): _opaque,
    (DOMAIN, RECURRENCE): recurrent,
    (DOMAIN, REQUIRE): like_first,
    (DOMAIN, KEEP): like_first,
    (DOMAIN, REPORT): lambda _: Result(ir.DataType.INT64, [4]),
}
