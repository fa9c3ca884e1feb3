"""Comparisons, choices, and the ops on truth values and on bits."""

import math
import operator
from collections.abc import Callable

from workers.iree_backend.kernels.writing.terms import Term, apply
from workers.iree_backend.mlir.elements import BOOL
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.formulas import Formula, plain
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsTerm, KernelSite
from workers.iree_backend.ways.objections import on_sizes
from workers.iree_backend.ways.site import Site


def _condition(site: KernelSite, position: int) -> Term:
    return site.term(position).broadcast(site.result_shape)


def _compared(op: str, *, swapped: bool = False) -> Callable[[KernelSite], Term]:
    return lambda site: apply(op, site.real(swapped), site.real(not swapped), result=BOOL)


def _connected(op: str) -> Callable[[KernelSite], Term]:
    return lambda site: apply(op, *(_condition(site, at) for at in range(len(site.node.inputs))), result=BOOL)


def _chosen(site: KernelSite) -> Term:
    return apply("select", _condition(site, 0), site.real(1), site.real(2))


def _bit_shift(site: Site, x: Value, by: Value) -> Value:
    """LLVM leaves a shift by the whole width undefined."""
    last = x.dtype.bitwidth - 1
    is_beyond = (by < 0) | (by > last)
    amount = is_beyond.choose(last, by)
    if site.attribute("direction") == "LEFT":
        return is_beyond.choose(0, x << amount)
    return x >> amount if x.is_signed else is_beyond.choose(0, x >> amount)


def _is_inf(site: Site, x: Value) -> Value:
    above, below = (int(site.attribute(f"detect_{side}", 1)) for side in ("positive", "negative"))
    return (x.equals(math.inf) & above) | (x.equals(-math.inf) & below)


ENTRIES = {
    "And": Entry(AsTerm(_connected("and"), in_masks=True), Iree()),
    "BitShift": Entry(Formula(_bit_shift)),
    "BitwiseAnd": Entry(Formula(plain(operator.and_))),
    "BitwiseNot": Entry(Formula(plain(operator.invert))),
    "BitwiseOr": Entry(Formula(plain(operator.or_))),
    "BitwiseXor": Entry(Formula(plain(operator.xor))),
    "Equal": Entry(
        AsTerm(_compared("oeq"), on_positions="eq"), Formula(plain(Value.equals), unless=on_sizes), Iree()
    ),
    "Greater": Entry(AsTerm(_compared("olt", swapped=True), on_positions="sgt"), Formula(plain(operator.gt))),
    "GreaterOrEqual": Entry(
        AsTerm(_compared("ole", swapped=True), on_positions="sge"), Formula(plain(operator.ge))
    ),
    "IsInf": Entry(Formula(_is_inf)),
    "IsNaN": Entry(
        AsTerm(lambda site: apply("uno", site.real(0), 0, result=BOOL)), Formula(plain(Value.is_nan))
    ),
    "Less": Entry(AsTerm(_compared("olt"), on_positions="slt"), Formula(plain(operator.lt))),
    "LessOrEqual": Entry(AsTerm(_compared("ole"), on_positions="sle"), Formula(plain(operator.le))),
    "Not": Entry(AsTerm(_connected("not"), in_masks=True), Iree()),
    "Or": Entry(AsTerm(_connected("or"), in_masks=True), Iree()),
    "Where": Entry(AsTerm(_chosen, in_masks=True), Formula(plain(Value.choose), unless=on_sizes), Iree()),
    "Xor": Entry(Iree()),
}
