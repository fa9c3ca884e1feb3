"""Arithmetic, comparisons, logic and casts. Exporters compute sizes with them, so their rules follow elements."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.ops.elementwise import arithmetic
from passes.ops.elementwise.arithmetic import Arithmetic
from passes.ops.record.needs import Divisor, Needs, broadcasts, singles
from passes.ops.record.op import BY_ONNX, Op, ShapeRule, like_first, nothing
from passes.ops.record.roles import Kind, Role
from passes.ops.record.traits import NO_TRAITS, T, Trait
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr, total
from passes.symbolic.info import Output


def broadcast_needs(view: NodeView) -> Needs:
    """Shapes that broadcast."""
    # A Sum may have thousands of operands, with few distinct shapes.
    for one, other in itertools.combinations(dict.fromkeys(view), 2):
        yield from broadcasts(one, other)


def _dividing_needs(view: NodeView) -> Needs:
    """Shapes that broadcast, and no integer divisor of 0."""
    yield from broadcast_needs(view)
    if view.is_integer(1):
        yield Divisor(1)


def _where_shape(view: NodeView) -> Output:
    return arithmetic.mapped(view, view.dtype(1), arithmetic.select)


def _cast_shape(view: NodeView) -> Output:
    info = view.input(0)
    dtype = view.dtype(1) if view.op == "CastLike" else ir.DataType(view.required("to"))
    elements = None if info.elements is None else [arithmetic.cast(view, e, dtype) for e in info.elements]
    return Output(dtype, info.shape, elements, info.reason)


def truncates(view: NodeView) -> ir.DataType | None:
    """The integer type that a node casts floats to, if it does."""
    if view.op not in ("Cast", "CastLike") or not view.is_float(0):
        return None
    target = view.inferrer.info(view.node.outputs[0]).dtype
    return target if target is not None and target.is_integer() else None


def _cast_role(view: NodeView) -> Role | None:
    target = truncates(view)
    return Role(Kind.POSITIVE) if target is not None and not target.is_signed() else None


def _clip_shape(view: NodeView) -> Output:
    integers = view.input(0).integers()
    low, high = (view.input(index).integers() if view.has(index) else () for index in (1, 2))
    if integers is None or low is None or high is None:
        return like_first(view)
    clipped = [view.extremum("min", [view.extremum("max", [item, *low]), *high]) for item in integers]
    return like_first(view)._replace(elements=clipped)


def _clip_needs(view: NodeView) -> Needs:
    """One number for each bound."""
    return singles(view, 1, 2)


def _equal_role(view: NodeView) -> Role | None:
    """A float that is compared with itself is tested for NaN."""
    return Role(Kind.SPECIAL) if view.node.inputs[0] is view.node.inputs[1] and view.is_float(0) else None


def _broadcasting(names: str, shape: ShapeRule, traits: Trait = NO_TRAITS, **rest: Any) -> Op:
    # Before opset 7, these ops broadcast in another way.
    return Op(names, shape, rest.pop("needs", broadcast_needs), T.BROADCASTS | traits, since=7, **rest)


def _comparing(name: str, on_integers: Callable[..., Expr], on_floats: Callable[..., Any], **rest: Any) -> Op:
    rule = Arithmetic(on_integers, on_floats, gives_bool=True)
    return _broadcasting(name, rule, T.COMPARES | T.SHAPE_ARITHMETIC, **rest)


def _unary(names: str, shape: ShapeRule, traits: Trait = NO_TRAITS, **rest: Any) -> Op:
    return Op(names, shape, nothing, T.ELEMENTWISE | traits, **rest)


_BASIC = T.SHAPE_ARITHMETIC | T.FUSIBLE | T.ROUNDS_ONCE | T.WIDE_INTEGERS
_EXACT = T.SHAPE_ARITHMETIC | T.EXACT
_WIDE = _EXACT | T.WIDE_INTEGERS
_ROUNDED = T.SHAPE_ARITHMETIC | T.ROUNDS_ONCE
_CAST = _EXACT | T.KEEPS_ORDER | T.TAKES_BFLOAT16

RECORDS = (
    _broadcasting("Add", Arithmetic(lambda _, a, b: a + b, np.add, grows=True), _BASIC),
    _broadcasting("Sub", Arithmetic(lambda _, a, b: a - b, np.subtract, grows=True), _BASIC),
    _broadcasting("Mul", Arithmetic(lambda _, a, b: a * b, np.multiply, grows=True), _BASIC),
    _broadcasting(
        "Div",
        Arithmetic(arithmetic.truncated, np.divide),
        _BASIC,
        needs=_dividing_needs,
        values={1: Kind.NONZERO},
    ),
    _broadcasting(
        "Mod",
        Arithmetic(arithmetic.remainder),
        T.SHAPE_ARITHMETIC | T.WIDE_INTEGERS,
        needs=_dividing_needs,
        values={
            0: lambda view: Role(Kind.SPECIAL) if view.is_float(0) else None,
            1: lambda view: Role(Kind.SPECIAL if view.is_float(0) else Kind.NONZERO),
        },
    ),
    _broadcasting("Pow", Arithmetic(arithmetic.power, arithmetic.exact_power, grows=True), deciding=(1,)),
    _broadcasting("Sum", Arithmetic(lambda _, *items: total(items), grows=True), T.ROUNDS_ONCE),
    _broadcasting("Mean", Arithmetic()),
    _broadcasting("Min", arithmetic.extreme("min", np.minimum), _WIDE | T.BOUNDS),
    _broadcasting("Max", arithmetic.extreme("max", np.maximum), _WIDE | T.BOUNDS),
    Op("Clip", _clip_shape, _clip_needs, _WIDE | T.ELEMENTWISE | T.BOUNDS | T.FUSIBLE | T.PASSES_FLOAT16),
    _broadcasting("PRelu", Arithmetic(), T.FUSIBLE),
    _unary("Relu", Arithmetic(lambda view, a: view.extremum("max", [a, 0])), T.CHOOSES | T.FUSIBLE),
    _unary("Neg", Arithmetic(lambda _, a: -a, np.negative), _WIDE),
    _unary("Abs", Arithmetic(lambda view, a: view.extremum("max", [a, -a]), np.abs), _WIDE),
    _unary(
        "Sign",
        Arithmetic(lambda view, a: view.is_positive(a) - view.is_positive(-a)),
        _EXACT | T.SMALL_RESULT,
    ),
    _unary("Floor", Arithmetic(on_floats=np.floor), _EXACT),
    _unary("Ceil", Arithmetic(on_floats=np.ceil), _EXACT),
    _unary("Round", Arithmetic(on_floats=np.rint), _EXACT),
    _unary("Sqrt", Arithmetic(on_floats=np.sqrt), _ROUNDED, values={0: Kind.POSITIVE}),
    _unary("Reciprocal", Arithmetic(on_floats=np.reciprocal), _ROUNDED, values={0: Kind.NONZERO}),
    _comparing(
        "Equal", lambda view, a, b: 1 - arithmetic.differs(view, a, b), np.equal, values={0: _equal_role}
    ),
    _comparing("Greater", lambda view, a, b: view.is_positive(a - b), np.greater),
    _comparing("GreaterOrEqual", lambda view, a, b: view.is_positive(a - b + 1), np.greater_equal),
    _comparing("Less", lambda view, a, b: view.is_positive(b - a), np.less),
    _comparing("LessOrEqual", lambda view, a, b: view.is_positive(b - a + 1), np.less_equal),
    _unary("IsInf", Arithmetic(gives_bool=True), T.PASSES_FLOAT16, values={0: Kind.SPECIAL}),
    _unary("IsNaN", Arithmetic(gives_bool=True), values={0: Kind.SPECIAL}),
    _unary("Not", Arithmetic(lambda _, a: 1 - a), T.SHAPE_ARITHMETIC),
    _broadcasting("And", Arithmetic(lambda _, a, b: a * b), T.SHAPE_ARITHMETIC),
    _broadcasting("Or", Arithmetic(lambda _, a, b: a + b - a * b), T.SHAPE_ARITHMETIC),
    _broadcasting("Xor", Arithmetic(lambda _, a, b: a + b - 2 * a * b)),
    _broadcasting("Where", _where_shape, _WIDE),
    _unary("BitwiseNot", like_first, T.WIDE_INTEGERS),
    _broadcasting("BitwiseAnd BitwiseOr BitwiseXor", Arithmetic(), T.WIDE_INTEGERS),
    _broadcasting("BitShift", Arithmetic(), values={1: Kind.SHIFT}),
    _unary("Cast", _cast_shape, _CAST | T.FUSIBLE, since=6, values={0: _cast_role}),
    _unary("CastLike", _cast_shape, _CAST | T.READS_TYPE, values={0: _cast_role}),
    Op("BitCast", BY_ONNX, nothing, T.ELEMENTWISE | T.READS_TYPE | T.TAKES_BFLOAT16),
)
