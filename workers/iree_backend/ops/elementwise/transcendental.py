"""Exponentials, logarithms, and the circular and hyperbolic functions."""

from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.elements import DOUBLE
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.formulas import Formula, plain
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsTerm, unary
from workers.iree_backend.ways.site import Site


def in_float64(site: Site) -> str | None:
    return f"IREE has no {site.node.op_type} for float64" if site.dtype(site[0]) == DOUBLE else None


ENTRIES = {
    "Acos": Entry(Formula(plain(functions.acos)), refusal=in_float64),
    "Acosh": Entry(Formula(plain(functions.acosh))),
    "Asin": Entry(Formula(plain(functions.asin)), refusal=in_float64),
    "Asinh": Entry(Formula(plain(functions.asinh))),
    "Atan": Entry(Iree(), refusal=in_float64),
    "Atanh": Entry(Formula(plain(functions.atanh))),
    "Cos": Entry(Formula(plain(functions.cos)), refusal=in_float64),
    "Cosh": Entry(Formula(plain(functions.cosh))),
    "Erf": Entry(AsTerm(unary("erf")), Iree(), refusal=in_float64),
    "Exp": Entry(AsTerm(unary("exp")), Formula(plain(functions.exp))),
    "Expm1": Entry(Iree()),
    "Log": Entry(Formula(plain(functions.log))),
    "Log1p": Entry(Iree()),
    "Sin": Entry(Formula(plain(functions.sin)), refusal=in_float64),
    "Sinh": Entry(Formula(plain(functions.sinh))),
    "Tan": Entry(Formula(plain(functions.tan)), refusal=in_float64),
    "Tanh": Entry(AsTerm(unary("tanh")), Iree(), refusal=in_float64),
}
