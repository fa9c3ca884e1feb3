"""What many nodes together need of their sizes."""

from collections.abc import Container, Iterable

import onnx_ir as ir

from passes.needs import needs_of
from passes.ops import SizeAgreement
from passes.ops.record.broadcasting import may_stretch
from passes.shapes import Expr, ShapeAnalysis
from passes.symbolic.expr import extremum

_LIMITED_BY = {
    **dict.fromkeys(("AveragePool", "MaxPool"), "an input is too short for a pool's window"),
    "Slice": "an input is too long for its table",
}


def agreements(nodes: Iterable[ir.Node], shapes: ShapeAnalysis) -> dict[SizeAgreement, list[ir.Node]]:
    """Each with the nodes that need it."""
    found: dict[SizeAgreement, list[ir.Node]] = {}
    for node in nodes:
        for need in needs_of(node, shapes):
            if isinstance(need, SizeAgreement):
                found.setdefault(need, []).append(node)
    return found


def are_over(expressions: Iterable[Expr], inputs: Container[ir.Value]) -> bool:
    """Whether the dims of these inputs decide them."""
    symbols = (symbol for expression in expressions for symbol in expression.symbols())
    return all(symbol.kind == "shape" and symbol.source in inputs for symbol in symbols)


def equalities(
    nodes: Iterable[ir.Node], shapes: ShapeAnalysis, inputs: Container[ir.Value]
) -> dict[str, Expr]:
    """What some dims of `inputs` equal, in terms of the others, in any call that these nodes' code is given."""
    found: dict[str, Expr] = {}
    for each in agreements(nodes, shapes):
        if not are_over((each.left, each.right), inputs):
            continue
        left, right = (side.substitute(found) for side in (each.left, each.right))
        for side, other in ((right, left), (left, right)):
            if (symbol := side.singleton()) and symbol not in other.symbols() and not other.is_constant(0):
                found = {name: size.substitute({symbol.name: other}) for name, size in found.items()}
                found[symbol.name] = other
                break
    return found


def may_broadcast_unforeseen(node: ir.Node, shapes: ShapeAnalysis, inputs: Container[ir.Value]) -> bool:
    """Whether a size that is not known before the run decides if one of the node's dims broadcasts."""
    return any(
        each.may_broadcast
        and not are_over((each.left, each.right), inputs)
        and (may_stretch(each.left, each.right) or may_stretch(each.right, each.left))
        for each in agreements([node], shapes)
    )


def limits(shapes: ShapeAnalysis) -> dict[SizeAgreement, list[ir.Node]]:
    """The limits that the analysis has assumed, each as a size that must agree with its clamped self."""
    return {
        SizeAgreement(
            size,
            extremum("max", [extremum("min", [size, largest]), -largest]),
            rule=_LIMITED_BY.get(node.op_type, ""),
        ): [node]
        for (size, largest), node in shapes.limits.items()
    }
