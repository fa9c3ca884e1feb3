"""The parts of an If, a Loop and a Scan, which ONNX tells apart only by their places."""

from typing import NamedTuple

import onnx_ir as ir

from passes.graph.edges import constant_of, is_read

_BODIES = {
    "If": {"then_branch": "the then branch", "else_branch": "the else branch"},
    "Loop": {"body": "the body"},
    "Scan": {"body": "the body"},
}


class CarriedValue(NamedTuple):
    first: ir.Value
    current: ir.Value
    following: ir.Value
    last: ir.Value


class ScannedRows(NamedTuple):
    """A tensor outside a loop, and the row of it that one turn reads or makes."""

    whole: ir.Value
    row: ir.Value
    axis: int
    is_reversed: bool


class Turns(NamedTuple):
    """A Loop or a Scan."""

    body: ir.Graph
    carried: list[CarriedValue]
    scanned: list[ScannedRows]
    stacked: list[ScannedRows]
    most: ir.Value | None = None
    starts: ir.Value | None = None
    goes_on: ir.Value | None = None
    counter: ir.Value | None = None


def is_control(node: ir.Node) -> bool:
    return node.op_type in _BODIES and not node.domain


def named_bodies(node: ir.Node) -> dict[ir.Graph, str]:
    """A control's bodies, the then branch first, each with what to call it."""
    return {node.attributes[name].as_graph(): what for name, what in _BODIES[node.op_type].items()}


def turns_of(node: ir.Node) -> Turns | None:
    """None for an If, and for a node whose operands and outputs do not match its body's."""
    if node.op_type == "If":
        return None
    (body,) = named_bodies(node)
    skipped, rows = (2, 0) if node.op_type == "Loop" else (0, node.attributes.get_int("num_scan_inputs") or 0)
    given = [value for value in node.inputs[skipped:] if value is not None]
    taken, made = body.inputs[skipped:], body.outputs[skipped // 2 :]
    states = len(given) - rows
    if not (len(given) == len(taken) == len(node.inputs) - skipped and 0 <= states <= len(made)):
        return None
    if len(made) != len(node.outputs):
        return None

    def listed(side: str, wholes: list[ir.Value], own: list[ir.Value]) -> list[ScannedRows]:
        axes, directions = (
            [*node.attributes.get_ints(f"scan_{side}_{what}", ()), *[0] * len(own)]
            for what in ("axes", "directions")
        )
        return list(map(ScannedRows, wholes, own, axes, map(bool, directions)))

    turns = Turns(
        body,
        list(map(CarriedValue, given[:states], taken, made, node.outputs)),
        listed("input", given[states:], list(taken[states:])),
        listed("output", list(node.outputs[states:]), list(made[states:])),
    )
    if node.op_type == "Scan":
        return turns
    most, starts = node.inputs[:2]
    return turns._replace(most=most, starts=starts, goes_on=body.outputs[0], counter=body.inputs[0])


def handed_on(result: ir.Value) -> ir.Value:
    """What a body's output is. ONNX needs an Identity to return a value twice, or one from outside."""
    node = result.producer()
    if node is None or node.op_type != "Identity" or node.domain or result.uses():
        return result
    source = node.inputs[0]
    return result if source is None or constant_of(source) is not None else source


def before_copies(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type == "Identity" and (source := node.inputs[0]):
        value = source
    return value


def is_invariant(carried: CarriedValue) -> bool:
    return handed_on(carried.following) is carried.current


def is_idle(carried: CarriedValue) -> bool:
    """It only goes round, and nothing else reads it."""
    readers = {use.node for use in carried.current.uses()}
    if not is_invariant(carried) or is_read(carried.last) or readers - {carried.following.producer()}:
        return False
    graph = carried.current.graph
    return graph is not None and [handed_on(each) for each in graph.outputs].count(carried.current) == 1
