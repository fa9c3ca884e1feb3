"""What each input of a graph is used for, which decides the values that are valid for it."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx_ir as ir

from passes.needs import needs_of
from passes.ops import Operands
from passes.ops.needs import Divisor, Indices, Need
from passes.shapes import Expr, ShapeAnalysis, Unknown
from passes.symbolic.expr import ZERO, extremum
from workers.check.forms import Form, forms_of
from workers.check.quantised_ops import Places, operand_at, signature
from workers.check.spans import SAME_ELEMENTS, span_of


class Kind(Enum):
    DISTINCT_LABEL = auto()
    DISTINCT_INDEX = auto()
    """Scatter's result is undefined where two indices are equal."""
    LABEL = auto()
    """An index that does not count from the end."""
    INDEX = auto()
    AXES = auto()
    NEW_AXES = auto()
    SCALE = auto()
    ZERO_POINT = auto()
    SHARED_ZERO_POINT = auto()
    """onnxruntime wants it equal for all channels."""
    STORED = auto()
    """Quantised integers, which spread around the middle of their type."""
    PACKED = auto()
    """Bytes that hold several quantised numbers, or the zero points of their blocks."""
    BLOCK_SCALE = auto()
    ROTATION = auto()
    """A sine or a cosine."""
    POSITIVE = auto()
    NONZERO = auto()
    COUNT = auto()
    """A small size, step or number of turns."""
    SHIFT = auto()
    SPECIAL = auto()
    """The op says what becomes of NaN and infinity."""
    SUMMED = auto()
    """A weight of a sum of products."""
    BIAS = auto()
    """It is added to a sum of products."""
    MASK = auto()
    """It is added to the scores of a softmax that is then tested for NaN, as a row of minus infinity gives."""
    MASKED_OUT = auto()
    """What a Where puts into such a mask to hide a score."""
    OFFSET = auto()
    """An index is computed from it, and no range is known to be valid. 0 is the best guess."""


@dataclass(frozen=True)
class Role:
    kind: Kind
    limits: tuple[Expr, ...] = ()
    """Indices and axes are below these."""
    axis: int | None = None
    """The axis with one place for each limit. With none, every element is below all of them."""
    terms: int = 1
    """How many products each sum has."""
    typical: float = 1.0
    """The size of a scale that keeps real values near 1."""
    least: Expr = ZERO
    """No label is below it."""
    form: tuple[Form, tuple[Expr, ...]] | None = None
    """What draws valid counts, and the shape that they must fit."""


SPREAD = 1 / 6
"""The standard deviation of quantised integers, as a share of their type's range."""
_STEPS = 256 * SPREAD
_UNIFORM_SPREAD = 12**-0.5
_DISTINCT = (Kind.DISTINCT_INDEX, Kind.DISTINCT_LABEL)
_PACKED = ("GatherBlockQuantized", "MatMulNBits")
_MASKS = {"Attention": 3, "EmbedLayerNormalization": 7, "MultiHeadAttention": 4, "QAttention": 5}


_KINDS: dict[Kind, dict[str, tuple[int, ...]]] = {
    Kind.POSITIVE: {
        "BatchNormalization": (4,),
        "Log": (0,),
        "Sqrt": (0,),
    },
    Kind.NONZERO: {"Div": (1,), "Mod": (1,), "Range": (2,), "Reciprocal": (0,), "Slice": (4,)},
    Kind.COUNT: {
        "ConstantOfShape": (0,),
        "Expand": (1,),
        "Loop": (0,),
        "OneHot": (1,),
        "Pad": (1,),
        "Range": (0, 1),
        "Reshape": (1,),
        "Resize": (2, 3),
        "Split": (1,),
        "Tile": (1,),
        "TopK": (1,),
    },
    Kind.SHIFT: {"BitShift": (1,)},
    Kind.SPECIAL: {"IsInf": (0,), "IsNaN": (0,)},
}
_AXES = {"CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1}
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_WEIGHTS_FIRST = frozenset({"Conv", "ConvInteger", "QLinearConv"})
"""The first axis of their weights is that of their results' channels."""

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
    """Kinds are listed from the strictest."""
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
    if not index.limits or _is_float(node.outputs[0], shapes):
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
    found = signature(node.op_type, len(node.inputs))
    if node.op_type in ("Add", "Mul"):
        return [each for side in (0, 1) for each in _after_integer_product(node, side, shapes)]
    demands: Demands = []
    terms = _terms(node, shapes, found.operands[-1].data) if found.is_product else 1
    for places in (*found.operands, *filter(None, [found.result])):
        use = Role(Kind.SUMMED, terms=terms) if found.is_product and places is found.operands[-1] else None
        demands += _stored(
            node, places, roles.get(node.outputs[0]) if node.op_type == "DequantizeLinear" else use, shapes
        )
    return [*demands, (operand_at(node.inputs, found.bias), Role(Kind.BIAS, terms=terms))]


def _stored(node: ir.Node, places: Places, use: Role | None, shapes: ShapeAnalysis) -> Demands:
    """`use` is the role of the real values that the integers stand for."""
    data = node.outputs[0] if places.data is None else operand_at(node.inputs, places.data)
    dtype = Unknown("no data") if data is None else shapes.dtype(data)
    bits = 8 if isinstance(dtype, Unknown) or not dtype.is_integer() else dtype.bitwidth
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
            Role(Kind.SHARED_ZERO_POINT if node.op_type == "QLinearConv" else Kind.ZERO_POINT),
        ),
    ]


def _after_integer_product(node: ir.Node, side: int, shapes: ShapeAnalysis) -> Demands:
    """The bias and the scale of a MatMulInteger or a ConvInteger are operands of the nodes after it."""
    steps, source = _STEPS**2, node.inputs[side]
    while source is not None and (producer := source.producer()) is not None:
        op, (source, *others) = producer.op_type, producer.inputs or (None,)
        if op in ("ConvInteger", "MatMulInteger"):
            terms = _terms(producer, shapes, 1)
            scale = Role(Kind.SCALE, typical=1 / (steps * math.sqrt(terms)))
            return [(node.inputs[1 - side], scale if node.op_type == "Mul" else Role(Kind.BIAS, terms=terms))]
        if op == "Mul" and _is_dynamic_scale(others[0]):
            steps /= _STEPS
        elif op not in SAME_ELEMENTS and (op != "Add" or _is_float(producer.outputs[0], shapes)):
            break
    return []


def _axis_before(node: ir.Node, axis: int | None) -> int | None:
    if axis is not None and node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return order[axis] if order else -1 - axis
    return axis if node.op_type in ("Cast", "Identity") else None


def _demands(node: ir.Node, shapes: ShapeAnalysis) -> Demands:
    op, inputs = node.op_type, node.inputs
    by_position = {at: Role(kind) for kind, ops in _KINDS.items() for at in ops.get(op, ())}
    if (target := truncates(node, shapes)) is not None and not target.is_signed():
        by_position[0] = Role(Kind.POSITIVE)
    if op == "Mod" and _is_float(node.outputs[0], shapes):
        by_position = dict.fromkeys((0, 1), Role(Kind.SPECIAL))
    if op == "Equal" and inputs[0] is inputs[1] and _is_float(node.inputs[0], shapes):
        by_position[0] = Role(Kind.SPECIAL)
    given = Operands(node, shapes)
    by_position |= {at: Role(Kind.COUNT, form=(form, given[0])) for at, form in forms_of(given).items()}
    if op in _PACKED:
        by_position |= _packed(node, shapes)
    elif op == "GroupQueryAttention":
        by_position |= {7: Role(Kind.ROTATION), 8: Role(Kind.ROTATION)}
    elif node.domain and op == "RotaryEmbedding":
        by_position |= {2: Role(Kind.ROTATION), 3: Role(Kind.ROTATION)}
    elif node.domain and op in _MASKS:
        by_position |= _attending(node, shapes)
    data = shapes.shape(inputs[0]) if inputs and inputs[0] is not None else Unknown("no data")
    if not isinstance(data, Unknown):
        rank = (Expr.of(len(data)),)
        if op in _AXES:
            by_position[_AXES[op]] = Role(Kind.AXES, rank)
        elif op == "Unsqueeze":
            by_position[1] = Role(Kind.NEW_AXES, rank)
    if op in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        terms = _terms(node, shapes, 1)
        by_position |= {1: Role(Kind.SUMMED, terms=terms), 2: Role(Kind.BIAS, terms=terms)}
    needed = (each for need in needs_of(node, shapes) for each in _needed(need))
    return [(inputs[at], role) for at, role in (*by_position.items(), *needed) if at < len(inputs)]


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


def _attending(node: ir.Node, shapes: ShapeAnalysis) -> dict[int, Role]:
    """A mask of one dim holds lengths, and any other holds zeros and ones."""
    mask, terms = _MASKS[node.op_type], _terms(node, shapes, 1)
    given = Operands(node, shapes)
    bound = given[0][1] + 1 if len(given[mask]) == 1 else Expr.of(2)
    projection = {1: Role(Kind.SUMMED, terms=terms), 2: Role(Kind.BIAS, terms=terms)}
    return {mask: Role(Kind.LABEL, (bound,))} | (projection if node.op_type == "Attention" else {})


def _packed(node: ir.Node, shapes: ShapeAnalysis) -> dict[int, Role]:
    """Any bytes are valid. A scale has either sign, as the quantisers write it."""
    levels, terms = 1 << node.attributes.get_int("bits", 4), node.attributes.get_int("K", 1)
    roles = {
        2: Role(Kind.BLOCK_SCALE, typical=1 / (levels * _UNIFORM_SPREAD * math.sqrt(terms))),
        3: Role(Kind.PACKED, typical=levels / 2),
    }
    if node.op_type == "MatMulNBits":
        return roles | {1: Role(Kind.PACKED)}
    table = Operands(node, shapes)[0]
    return roles | {
        0: Role(Kind.PACKED),
        1: Role(Kind.INDEX, (table[node.attributes.get_int("gather_axis", 0)],)),
    }


def truncates(node: ir.Node, shapes: ShapeAnalysis) -> ir.DataType | None:
    """The integer type that a node casts floats to, if it does."""
    if (
        node.op_type not in ("Cast", "CastLike")
        or node.inputs[0] is None
        or not _is_float(node.inputs[0], shapes)
    ):
        return None
    target = shapes.dtype(node.outputs[0])
    return target if not isinstance(target, Unknown) and target.is_integer() else None


def _is_float(value: ir.Value | None, shapes: ShapeAnalysis) -> bool:
    dtype = Unknown("no value") if value is None else shapes.dtype(value)
    return not isinstance(dtype, Unknown) and dtype.is_floating_point()


def _terms(node: ir.Node, shapes: ShapeAnalysis, place: int | None) -> int:
    """Of each sum, for the weights at `place`."""
    weight = operand_at(node.inputs, place)
    shape = Unknown("no weights") if weight is None else shapes.shape(weight)
    if isinstance(shape, Unknown) or not shape:
        return 1
    dims = [dim.constant or 1 for dim in shape]
    if node.op_type in _WEIGHTS_FIRST:
        return math.prod(dims[1:])
    if node.op_type == "ConvTranspose":
        return dims[0] * math.prod(dims[2:])
    transposed = node.attributes.get_int("transB", 0)
    return dims[-1] if len(dims) == 1 or transposed else dims[-2]
