"""What each input of a graph is used for, which decides the values that are valid for it."""

import math
from dataclasses import replace

import onnx_ir as ir

from passes.needs import needs_of
from passes.ops import Divisor, Indices, Need, record_of, signature_of
from passes.ops.record.roles import Kind, Role
from passes.ops.record.signatures import Places, operand_at
from passes.shapes import ShapeAnalysis
from passes.symbolic.expr import ZERO, extremum
from workers.check.reading.spans import SAME_ELEMENTS, span_of

SPREAD = 1 / 6
"""The standard deviation of quantised integers, as a share of their type's range."""
_STEPS = 256 * SPREAD
_DISTINCT = (Kind.DISTINCT_INDEX, Kind.DISTINCT_LABEL)

Demands = list[tuple[ir.Value | None, Role]]


def input_roles(graph: ir.Graph, shapes: ShapeAnalysis) -> dict[ir.Value, Role]:
    roles: dict[ir.Value, Role] = {}
    for node in reversed(list(graph.all_nodes())):
        for value, role in (
            *_demands(node, shapes),
            *_quantised(node, shapes, roles),
            *_passed_on(node, shapes, roles),
        ):
            if value is not None:
                roles[value] = _both(role, roles[value]) if value in roles else role
    return roles


def _both(one: Role, other: Role) -> Role:
    first, second = sorted((one, other), key=lambda role: role.kind.value)
    least = extremum("max", [first.least, second.least]) if second.limits else first.least
    if not second.limits or (first.limits, first.axis) == (second.limits, second.axis):
        return replace(first, least=least)
    return Role(first.kind, tuple(dict.fromkeys((*first.limits, *second.limits))), least=least)


def _passed_on(node: ir.Node, shapes: ShapeAnalysis, roles: dict[ir.Value, Role]) -> Demands:
    wanted = [roles[output] for output in node.outputs if output in roles]
    kinds = {role.kind for role in wanted}
    if (node.op_type == "Softmax" and Kind.SPECIAL in kinds) or (
        node.op_type == "Add" and Kind.MASK in kinds
    ):
        return [(value, Role(Kind.MASK)) for value in node.inputs]
    if node.op_type == "Where" and Kind.MASK in kinds:
        hiding = node.inputs[2]
        return [(hiding, Role(Kind.MASKED_OUT))] if hiding is not None and len(hiding.uses()) == 1 else []
    if node.op_type == "Where":
        return [
            (value, replace(role, axis=None)) for value in node.inputs[1:] for role in wanted if role.limits
        ]
    if node.op_type == "Mul" and Kind.SCALE in kinds:
        return _factors(node, next(role.typical for role in wanted if role.kind is Kind.SCALE))
    if node.op_type in ("Add", "Mul", "Sub"):
        indices = (role for role in wanted if role.limits or role.kind is Kind.OFFSET)
        return [(node.inputs[at], _term(node, at, role, shapes)) for role in indices for at in (0, 1)]
    if node.op_type not in SAME_ELEMENTS:
        return []
    sources = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    return [
        (value, replace(role, axis=_axis_before(node, role.axis))) for value in sources for role in wanted
    ]


def _term(node: ir.Node, place: int, index: Role, shapes: ShapeAnalysis) -> Role:
    """The role of an operand of the sum, difference or product that makes an index."""
    if not index.limits or shapes.view(node).is_float(0):
        return Role(Kind.OFFSET)
    least, limit = index.least, extremum("min", index.limits)
    span = span_of(node.inputs[1 - place], shapes)
    if node.op_type == "Mul":
        if span is None or not span[0].is_known_nonnegative():
            return Role(Kind.OFFSET)
        low, high = (extremum("max", [end, 1]) for end in span)
        least, limit = extremum("max", [-(-least // low), 0]), (limit - 1) // high + 1
    elif span is None and place == 1:  # Each operand gets half of the range.
        least, limit = ZERO, (limit - least + 1) // 2
    else:
        low, high = span or (ZERO, (limit - least - 1) // 2)
        if node.op_type == "Add":
            least, limit = least - low, limit - high
        else:
            least, limit = (high - limit + 1, low - least + 1) if place else (least + high, limit + low)
    return Role(Kind.DISTINCT_LABEL if index.kind in _DISTINCT else Kind.LABEL, (limit,), least=least)


def _factors(node: ir.Node, typical: float) -> Demands:
    """A product of two scales, of which the first is an activation's, unless the second is computed as one."""
    activation, other = node.inputs[:: -1 if _is_dynamic_scale(node.inputs[1]) else 1]
    return [
        (activation, Role(Kind.SCALE, typical=1 / _STEPS)),
        (other, Role(Kind.SCALE, typical=typical * _STEPS)),
    ]


def _is_dynamic_scale(value: ir.Value | None) -> bool:
    producer = None if value is None else value.producer()
    return producer is not None and producer.op_type == "DynamicQuantizeLinear"


def _quantised(node: ir.Node, shapes: ShapeAnalysis, roles: dict[ir.Value, Role]) -> Demands:
    found = signature_of(node)
    if node.op_type in ("Add", "Mul"):
        return [each for side in (0, 1) for each in _after_integer_product(node, side, shapes)]
    demands: Demands = []
    terms = record_of(node).terms(shapes.view(node)) if found.is_product else 1
    for places in (*found.operands, *filter(None, [found.result])):
        use = Role(Kind.SUMMED, terms=terms) if found.is_product and places is found.operands[-1] else None
        demands += _stored(
            node, places, roles.get(node.outputs[0]) if node.op_type == "DequantizeLinear" else use, shapes
        )
    return [*demands, (operand_at(node.inputs, found.bias), Role(Kind.BIAS, terms=terms))]


def _stored(node: ir.Node, places: Places, use: Role | None, shapes: ShapeAnalysis) -> Demands:
    """`use` is the role of the real values that the integers stand for."""
    data = node.outputs[0] if places.data is None else operand_at(node.inputs, places.data)
    dtype = None if data is None else shapes.info(data).dtype
    bits = dtype.bitwidth if dtype is not None and dtype.is_integer() else 8
    terms = use.terms if use else 1
    if bits == 32:
        role, steps = Role(Kind.BIAS, terms=terms), _STEPS**2 * math.sqrt(terms)
    else:
        is_weight = use is not None and use.kind is Kind.SUMMED
        role, steps = Role(Kind.STORED), 2**bits * SPREAD * math.sqrt(terms if is_weight else 1)
    return [
        (operand_at(node.inputs, places.data), role),
        (operand_at(node.inputs, places.scale), Role(Kind.SCALE, typical=1 / steps)),
        (
            operand_at(node.inputs, places.zero_point),
            Role(Kind.SHARED_ZERO_POINT if signature_of(node).shares_zero_points else Kind.ZERO_POINT),
        ),
    ]


def _after_integer_product(node: ir.Node, side: int, shapes: ShapeAnalysis) -> Demands:
    """The bias and the scale of a MatMulInteger or a ConvInteger are operands of the nodes after it."""
    steps, source = _STEPS**2, node.inputs[side]
    while source is not None and (producer := source.producer()) is not None:
        op, (source, *others) = producer.op_type, producer.inputs or (None,)
        if op in ("ConvInteger", "MatMulInteger"):
            terms = record_of(producer).terms(shapes.view(producer))
            scale = Role(Kind.SCALE, typical=1 / (steps * math.sqrt(terms)))
            return [(node.inputs[1 - side], scale if node.op_type == "Mul" else Role(Kind.BIAS, terms=terms))]
        if op == "Mul" and _is_dynamic_scale(others[0]):
            steps /= _STEPS
        elif op not in SAME_ELEMENTS and (op != "Add" or shapes.view(producer).is_float(0)):
            break
    return []


def _axis_before(node: ir.Node, axis: int | None) -> int | None:
    if axis is not None and node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return order[axis] if order else -1 - axis
    return axis if node.op_type in ("Cast", "Identity") else None


def _demands(node: ir.Node, shapes: ShapeAnalysis) -> Demands:
    stated = record_of(node).roles(shapes.view(node))
    needed = (each for need in needs_of(node, shapes) for each in _needed(need))
    return [(operand_at(node.inputs, place), role) for place, role in (*stated, *needed)]


def _needed(need: Need) -> list[tuple[int, Role]]:
    if isinstance(need, Divisor):
        return [(need.place, Role(Kind.NONZERO))]
    if not isinstance(need, Indices):
        return []
    limits, axis = tuple(limit for _, limit in need.ranges), -1 if len(need.ranges) > 1 else None
    if not all(least == -limit for least, limit in need.ranges):
        kind = Kind.DISTINCT_LABEL if need.are_written else Kind.LABEL
        return [
            (need.place, Role(kind, limits, axis, least=extremum("max", [low for low, _ in need.ranges])))
        ]
    kind = Kind.AXES if need.what == "axis" else Kind.DISTINCT_INDEX if need.are_written else Kind.INDEX
    return [(need.place, Role(kind, limits, axis))]
