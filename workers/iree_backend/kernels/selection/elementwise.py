"""Elementwise ops as terms. They join the kernel before them, so that its sums are finished in registers."""

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from passes.symbolic.expr import ONE
from workers.iree_backend.kernels.selection.reading import Reading, Result, Rule, as_float, follows_kernel
from workers.iree_backend.kernels.writing.terms import BOOL, FLOAT, Term, apply, number, walk
from workers.iree_backend.kernels.writing.views import UnfitError

Formula = Callable[[Reading], Term]

_MOST_RECOMPUTED_TERMS = 12
_OF_NUMBERS: dict[str, np.ufunc] = {"div": np.divide, "math.sqrt": np.sqrt}
"""Worked out beforehand, since attention's scale is written with them."""


def _clipped(x: Term, low: Term | float, high: Term | float) -> Term:
    return apply("below", apply("above", x, low), high)


def _clip(node: Reading) -> Term:
    # Without a bound, onnxruntime clips at the largest finite number.
    largest = float(node.dtype.max)
    return _clipped(node[0], node[1] if node.has(1) else -largest, node[2] if node.has(2) else largest)


def _leaky(x: Term, slope: Term | float) -> Term:
    return apply("select", apply("olt", x, 0, result=BOOL), x * slope, x)


def _gelu(node: Reading) -> Term:
    x = node[0]
    if node.attribute("approximate") == "tanh":
        return x * 0.5 * (apply("tanh", x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _power(node: Reading) -> Term:
    x, exponent = node[0], node.term(1)
    if exponent.op != "number" or exponent.number not in (2, 3):
        raise UnfitError("it needs a logarithm")
    return x * x if exponent.number == 2 else x * x * x


def _batch_norm(node: Reading) -> Term:
    if node.attribute("training_mode") or len(node.shape) < 2:
        raise UnfitError("it learns its statistics")
    scale, bias, mean, variance = (as_float(node.along(position, 1, node.shape)) for position in range(1, 5))
    return (node[0] - mean) * (scale / apply("math.sqrt", variance + node.attribute("epsilon", 1e-5))) + bias


def _cast(node: Reading) -> Term:
    """To a float. Casts to integers have no one answer out of range, so they stay with the code that is swept."""
    source = node.term(0)
    if node.dtype not in (FLOAT, ir.DataType.FLOAT16) or source.dtype == ir.DataType.BFLOAT16:
        raise UnfitError("no kernel makes this cast")
    return source.cast(FLOAT).cast(node.dtype)


def _condition(node: Reading, position: int) -> Term:
    return node.term(position).broadcast(node.shape)


def _folded(op: str) -> Formula:
    return lambda node: functools.reduce(
        functools.partial(apply, op), map(node.__getitem__, range(len(node.node.inputs)))
    )


def _compared(op: str, *, swapped: bool = False) -> Formula:
    return lambda node: apply(op, node[swapped], node[not swapped], result=BOOL)


def _unary(op: str) -> Formula:
    return lambda node: apply(op, node[0])


FORMULAS: dict[str, Formula] = {
    **{op: _folded(op.lower()) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    **{op: _unary(op.lower()) for op in ("Erf", "Exp", "Round", "Sigmoid", "Tanh")},
    **{op: _unary(f"math.{op.lower()}") for op in ("Ceil", "Floor", "Sqrt")},
    "Abs": _unary("math.absf"),
    "And": lambda node: apply("and", _condition(node, 0), _condition(node, 1), result=BOOL),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Equal": _compared("oeq"),
    "Gelu": _gelu,
    "Greater": _compared("olt", swapped=True),
    "GreaterOrEqual": _compared("ole", swapped=True),
    "HardSigmoid": lambda node: _clipped(
        node[0] * node.attribute("alpha", 0.2) + node.attribute("beta", 0.5), 0, 1
    ),
    "HardSwish": lambda node: node[0] * _clipped(node[0] * (1 / 6) + 0.5, 0, 1),
    "IsNaN": lambda node: apply("uno", node[0], 0, result=BOOL),
    "LeakyRelu": lambda node: _leaky(node[0], node.attribute("alpha", 0.01)),
    "Less": _compared("olt"),
    "LessOrEqual": _compared("ole"),
    "Neg": _unary("arith.negf"),
    "Not": lambda node: apply("not", _condition(node, 0), result=BOOL),
    "Or": lambda node: apply("or", _condition(node, 0), _condition(node, 1), result=BOOL),
    "PRelu": lambda node: _leaky(node[0], node[1]),
    "Pow": _power,
    "Reciprocal": lambda node: 1 / node[0],
    "Relu": lambda node: apply("above", node[0], 0),
    "Sum": _folded("add"),
    "Where": lambda node: apply("select", _condition(node, 0), node[1], node[2]),
}


def _placed(node: Reading) -> Result:
    term = FORMULAS[node.node.op_type](node)
    if term.op in _OF_NUMBERS and node.dtype == FLOAT and all(each.op == "number" for each in term.operands):
        with np.errstate(all="ignore"):
            return number(float(_OF_NUMBERS[term.op](*(np.float32(each.number) for each in term.operands))))
    is_stored_anyway = node.node.outputs[0].is_graph_output() and follows_kernel(term)
    if _is_cheaper_than_loading(node, term) and not is_stored_anyway:
        return term.narrowed(node.dtype)
    node.require_kernel_before(term)
    return node.computed(term)


def _is_cheaper_than_loading(node: Reading, term: Term) -> bool:
    """A square, a sign, a widening, or a step of arithmetic on scales."""
    op = node.node.op_type
    if sum(1 for _ in walk([term])) > _MOST_RECOMPUTED_TERMS:
        return False
    if op in ("Neg", "Pow") or (op == "Cast" and node.term(0).dtype.itemsize < node.dtype.itemsize):
        return True
    are_scales = all(view.buffer.is_constant or view.buffer.length == ONE for view in term.views())
    return are_scales and op in ("Add", "Cast", "Mul")


RULES: dict[str, Rule] = dict.fromkeys(FORMULAS, _placed)
