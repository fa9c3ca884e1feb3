"""Sums, products, quotients and powers, and the ops that round or bound a number."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from passes.graph.edges import constant_of
from workers.iree_backend.kernels.writing.terms import Term, apply
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.elements import DOUBLE, FLOAT, INT64
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ops.elementwise.transcendental import in_float64
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.formulas import Element, Formula, plain
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsTerm, KernelSite, always, of_scales, unary
from workers.iree_backend.ways.objections import on_sizes
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site


def _pairwise_sum(site: RewriteSite) -> ir.Value:
    operands = [site[place] for place in range(len(site.node.inputs))]
    return functools.reduce(lambda total, term: site.op("Add", total, term), operands)


def _with_both_bounds(site: RewriteSite) -> Replacement:
    """A bound that is left out is the type's largest finite number, so it still clips an infinity."""
    dtype, given = site.dtype(site[0]), [site.optional(1), site.optional(2)]
    if all(given) or dtype not in (ir.DataType.FLOAT16, FLOAT, DOUBLE):
        raise UnfitError("no infinity can pass its bounds")
    low, high = (site.constant(sign * np.finfo(dtype.numpy()).max, dtype) for sign in (-1, 1))
    return site.op("Clip", site[0], given[0] or low, given[1] or high)


def clipped(x: Term, low: Term | float, high: Term | float) -> Term:
    return apply("below", apply("above", x, low), high)


def _clip_term(site: KernelSite) -> Term:
    # Without a bound, onnxruntime clips at the largest finite number.
    largest = float(site.result_type.max)
    return clipped(
        site.real(0), site.real(1) if site.has(1) else -largest, site.real(2) if site.has(2) else largest
    )


def _small_power(site: KernelSite) -> Term:
    x, exponent = site.real(0), site.term(1)
    if exponent.op != "number" or exponent.number not in (2, 3):
        raise UnfitError("it needs a logarithm")
    return x * x if exponent.number == 2 else x * x * x


def _joined(op: str) -> Callable[[KernelSite], Term]:
    return lambda site: functools.reduce(
        functools.partial(apply, op), map(site.real, range(len(site.node.inputs)))
    )


def _folding(function: Callable[[Value, Value], Value]) -> Element:
    return lambda _site, *operands: functools.reduce(function, operands)


def _harmless_divisor(y: Value) -> Value:
    """A CPU ends the process on a division by 0, or of the least integer by -1."""
    return (y.equals(0) | y.equals(-1) if y.is_signed else y.equals(0)).choose(1, y)


def _divide(_site: Site, x: Value, y: Value) -> Value:
    if x.is_float:
        return x / y
    quotient = y.equals(0).choose(0, x / _harmless_divisor(y))
    return y.equals(-1).choose(-x, quotient) if x.is_signed else quotient


def _mod(site: Site, x: Value, y: Value) -> Value:
    rest = x % (y if x.is_float else _harmless_divisor(y))
    if site.attribute("fmod") or not x.is_signed:
        return rest
    rest = (~rest.equals(0) & ((rest < 0) ^ (y < 0))).choose(rest + y, rest)
    return rest.with_sign_of(y) if x.is_float else rest


def _pow(site: Site, x: Value, y: Value) -> Value:
    known = site.known(site[1])
    exponent = known.item() if known is not None and known.size == 1 else None
    if exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if not x.is_float:
        return _whole_power(x, y.to(INT64))
    if exponent in (0.5, -0.5):
        root = x.equals(-math.inf).choose(math.inf, abs(x.apply("math.sqrt")))
        return root if exponent > 0 else 1 / root
    if exponent == -1:
        return 1 / x
    fits = y.dtype == FLOAT or (isinstance(exponent, int) and abs(exponent) < 2**24)
    common = x.dtype if fits else DOUBLE
    return functions.power(x.to(common), y.to(common))


def _whole_power(x: Value, y: Value) -> Value:
    """From the 64th power on only 0, 1 and -1 have a result that fits."""
    result, square = x.like(1), x
    for bit in range(6):
        result = (y & 2**bit).equals(0).choose(result, result * square)
        square = square * square
    return (((y < 0) | (y > 63)) & ~abs(x).equals(1)).choose(0, result)


def _clip(_site: Site, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else (x < low).choose(low, x)
    return x if high is None else (x > high).choose(high, x)


def _sign(x: Value) -> Value:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


def _fractional_power(site: Site) -> str | None:
    base, exponent = site.dtype(site[0]), site.dtype(site[1])
    if base.is_floating_point() or exponent.is_integer():
        return None
    known = constant_of(site[1])
    is_whole = known is not None and known.size == 1 and float(known.numpy().item()).is_integer()
    return None if is_whole else "IREE cannot raise an integer to a power that may be a fraction"


def _on_natural_sizes(site: Site) -> str | None:
    """IREE rounds a quotient of sizes down, and ONNX toward 0."""
    if (reason := on_sizes(site)) is None:
        return None
    sizes = (
        size for value in (site[0], site[1], site.result) for size in site.shapes.info(value).integers() or ()
    )
    return reason if all(size.is_known_nonnegative() for size in sizes) else None


def _in_old_form(site: Site) -> str | None:
    return "its bounds are attributes, as before opset 11" if site.node.attributes else None


ENTRIES = {
    "Abs": Entry(AsTerm(unary("math.absf")), Formula(plain(abs))),
    "Add": Entry(
        AsTerm(_joined("add"), is_cheap=of_scales, in_masks=True, on_positions="add"),
        Formula(plain(operator.add), unless=on_sizes),
        Iree(),
    ),
    "Ceil": Entry(AsTerm(unary("math.ceil")), Iree()),
    "Clip": Entry(
        AsTerm(_clip_term), Rewrite(_with_both_bounds), Formula(_clip, unless=_in_old_form), Iree()
    ),
    "Div": Entry(AsTerm(_joined("div")), Formula(_divide, unless=_on_natural_sizes), Iree()),
    "Floor": Entry(AsTerm(unary("math.floor")), Iree()),
    "Max": Entry(AsTerm(_joined("max")), Formula(_folding(Value.maximum))),
    "Mean": Entry(Rewrite(lambda site: site.op("Div", _pairwise_sum(site), len(site.node.inputs)))),
    "Min": Entry(AsTerm(_joined("min")), Formula(_folding(Value.minimum))),
    "Mod": Entry(Formula(_mod), refusal=in_float64),
    "Mul": Entry(
        AsTerm(_joined("mul"), is_cheap=of_scales, in_masks=True),
        Formula(plain(operator.mul), unless=on_sizes),
        Iree(),
    ),
    "Neg": Entry(AsTerm(unary("arith.negf"), is_cheap=always), Formula(plain(operator.neg))),
    "Pow": Entry(AsTerm(_small_power, is_cheap=always), Formula(_pow), refusal=_fractional_power),
    "Reciprocal": Entry(AsTerm(lambda site: 1 / site.real(0)), Iree()),
    "Round": Entry(AsTerm(unary("round")), Iree()),
    "Sign": Entry(Formula(plain(_sign))),
    "Sqrt": Entry(AsTerm(unary("math.sqrt")), Iree()),
    "Sub": Entry(
        AsTerm(_joined("sub"), in_masks=True, on_positions="sub"),
        Formula(plain(operator.sub), unless=on_sizes),
        Iree(),
    ),
    "Sum": Entry(AsTerm(_joined("add")), Rewrite(lambda site: site.op("Identity", _pairwise_sum(site)))),
}
