"""The shapes of a back end's own ops."""

import onnx_ir as ir

from passes.ops.opaque import DOMAIN, KEEP, OP, RECURRENCE, REPORT, REQUIRE
from passes.shapes.call import Call, Rule
from passes.shapes.rules.elementwise import like_first
from passes.shapes.rules.linear import recurrent
from passes.symbolic.expr import Expr
from passes.symbolic.info import Result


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
