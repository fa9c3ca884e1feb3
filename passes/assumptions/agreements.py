"""Sizes that must agree for a graph to run, where the shapes alone do not prove that they do."""

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from passes.assumptions.caches import turn_of
from passes.assumptions.fused_ops import equal_sizes
from passes.graph.ops import BROADCASTING
from passes.shapes import Expr, ShapeAnalysis, Unknown
from passes.shapes.broadcasting import may_stretch
from passes.shapes.expr import extremum, product, total

_WINDOWED = frozenset({"AveragePool", "Conv", "LpPool", "MaxPool"})
_RESHAPING = frozenset({"Expand", "Reshape", "Squeeze"})
_COVERED = {*BROADCASTING, *_WINDOWED, *_RESHAPING, "Concat", "Gemm", "LayerNormalization", "MatMul", "Split"}


@dataclass(frozen=True)
class Agreement:
    left: Expr
    right: Expr
    may_broadcast: bool
    """They also agree if either is 1."""
    rule: str = ""
    """In words, where the sides would tell a user little."""

    def is_over(self, inputs: Container[ir.Value]) -> bool:
        """Whether the dims of these decide it."""
        symbols = (*self.left.symbols(), *self.right.symbols())
        return all(symbol.kind == "shape" and symbol.source in inputs for symbol in symbols)


class Equalities(NamedTuple):
    sizes: dict[str, Expr]
    """What some symbols equal, in terms of the others."""
    rests_on: list[Agreement]
    """They hold if the sides of each of these are equal."""


def agreements(nodes: Iterable[ir.Node], shapes: ShapeAnalysis) -> dict[Agreement, list[ir.Node]]:
    """Each with the nodes that need it."""
    found: dict[Agreement, list[ir.Node]] = {}
    for node in nodes:
        for left, right, may_broadcast in _pairs(node, shapes):
            if left != right and not (may_broadcast and (left.is_constant(1) or right.is_constant(1))):
                found.setdefault(Agreement(left, right, may_broadcast), []).append(node)
        for excess, rule in turn.demands() if (turn := turn_of(node, shapes)) else ():
            if not excess.is_constant(0):
                found.setdefault(Agreement(excess, Expr.of(0), False, rule), []).append(node)
    return found


def equalities(nodes: Iterable[ir.Node], shapes: ShapeAnalysis, inputs: Container[ir.Value]) -> Equalities:
    """Takes it that no dim of `inputs` broadcasts in these nodes, which is nearly always so and can be checked."""
    found = Equalities({}, [])
    for each, needing in agreements(nodes, shapes).items():
        # A fused op is written for sizes that are equal, such as a cache's head size that the model leaves open.
        if not ((each.may_broadcast or any(node.domain for node in needing)) and each.is_over(inputs)):
            continue
        left, right = (side.substitute(found.sizes) for side in (each.left, each.right))
        for side, other in ((right, left), (left, right)):
            if (symbol := side.singleton()) and symbol not in other.symbols() and not other.is_constant(0):
                solved = {name: size.substitute({symbol.name: other}) for name, size in found.sizes.items()}
                found = Equalities({**solved, symbol.name: other}, [*found.rests_on, each])
                break
    return found


def may_broadcast_unforeseen(node: ir.Node, shapes: ShapeAnalysis, inputs: Container[ir.Value]) -> bool:
    """Whether a size that is not known before the run decides if one of the node's dims broadcasts."""
    return any(
        each.may_broadcast
        and not each.is_over(inputs)
        and (may_stretch(each.left, each.right) or may_stretch(each.right, each.left))
        for each in agreements([node], shapes)
    )


def limits(shapes: ShapeAnalysis) -> dict[Agreement, list[ir.Node]]:
    """The limits that the analysis has assumed, each as a size that must agree with its clamped self."""
    found = {}
    for (size, largest), node in shapes.limits.items():
        found[Agreement(size, extremum("max", [extremum("min", [size, largest]), -largest]), False)] = [node]
    return found


def _pairs(node: ir.Node, shapes: ShapeAnalysis) -> Iterator[tuple[Expr, Expr, bool]]:
    op = "" if node.domain else node.op_type
    yield from ((left, right, False) for left, right in equal_sizes(node, shapes))
    if op not in _COVERED:
        return
    values = [*node.inputs[: 1 if op in _RESHAPING or op == "Split" else None]]
    values += node.outputs if op in _RESHAPING or op in _WINDOWED or op == "Split" else ()
    answers = [shapes.shape(value) for value in values if value is not None]
    known = [shape for shape in answers if not isinstance(shape, Unknown)]
    if len(known) < len(answers):
        return
    if op in ("Reshape", "Squeeze"):
        yield product(known[0]), product(known[1]), False
    elif op in _WINDOWED:
        if op == "Conv":
            yield known[0][1], known[1][1] * node.attributes.get_int("group", 1), False
        # An image that is smaller than the window gives a negative size.
        yield from ((dim, extremum("max", [dim, 0]), False) for dim in known[-1][2:])
    elif op == "Split":
        axis = node.attributes.get_int("axis", 0)
        yield known[0][axis], total(part[axis] for part in known[1:]), False
    elif op == "Concat":
        axis = node.attributes.get_int("axis", 0) % len(known[0])
        for other in known[1:]:
            yield from (
                (a, b, False) for i, (a, b) in enumerate(zip(known[0], other, strict=False)) if i != axis
            )
    elif op == "Gemm":
        transposed = [bool(node.attributes.get_int(name, 0)) for name in ("transA", "transB")]
        yield known[0][not transposed[0]], known[1][transposed[1]], False
    else:
        if op == "MatMul":
            yield known[0][-1], known[1][-min(2, len(known[1]))], False
            known = [shape[:-2] for shape in known]
        for first, second in itertools.combinations(dict.fromkeys(known), 2):
            yield from ((a, b, True) for a, b in zip(reversed(first), reversed(second), strict=False))
