"""What each input of a graph is used for, which decides the values that are valid for it."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx_ir as ir

from passes.assumptions.indexing import index_limits
from passes.shapes import Expr, ShapeAnalysis, Unknown


class Kind(Enum):
    DISTINCT_INDEX = auto()
    """Scatter's result is undefined where two indices are equal."""
    LABEL = auto()
    """An index that does not count from the end."""
    INDEX = auto()
    AXES = auto()
    NEW_AXES = auto()
    POSITIVE = auto()
    NONZERO = auto()
    COUNT = auto()
    """A small size, step or number of turns."""
    SHIFT = auto()
    SPECIAL = auto()
    """The op says what becomes of NaN and infinity."""
    SUMMED = auto()
    """A weight of a sum of products."""
    OFFSET = auto()
    """An index is computed from it, so no range is known to be valid. 0 is the best guess."""


@dataclass(frozen=True)
class Role:
    kind: Kind
    limits: tuple[Expr, ...] = ()
    """Indices and axes are below these."""
    axis: int | None = None
    """The axis with one place for each limit. With none, every element is below all of them."""
    terms: int = 1
    """How many products each sum has."""


_KINDS: dict[Kind, dict[str, tuple[int, ...]]] = {
    Kind.POSITIVE: {
        "BatchNormalization": (4,),
        "DequantizeLinear": (1,),
        "Log": (0,),
        "QLinearConv": (1, 4, 6),
        "QLinearMatMul": (1, 4, 6),
        "QuantizeLinear": (1,),
        "Sqrt": (0,),
    },
    Kind.NONZERO: {"Div": (1,), "Mod": (1,), "Range": (2,), "Reciprocal": (0,), "Slice": (4,)},
    Kind.COUNT: {
        "ConstantOfShape": (0,),
        "Expand": (1,),
        "GRU": (4,),
        "LSTM": (4,),
        "Loop": (0,),
        "OneHot": (1,),
        "Pad": (1,),
        "RNN": (4,),
        "Range": (0, 1),
        "Reshape": (1,),
        "Resize": (2, 3),
        "ReverseSequence": (1,),
        "Split": (1,),
        "Tile": (1,),
        "TopK": (1,),
    },
    Kind.SHIFT: {"BitShift": (1,)},
    Kind.SPECIAL: {"IsInf": (0,), "IsNaN": (0,)},
}
_AXES = {"CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1}
_SAME_ELEMENTS = {
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Concat", "Transpose", "Unsqueeze"),
}


def input_roles(graph: ir.Graph, shapes: ShapeAnalysis) -> dict[ir.Value, Role]:
    roles: dict[ir.Value, Role] = {}
    for node in reversed(list(graph.all_nodes())):
        for value, role in (*_demands(node, shapes), *_passed_on(node, roles)):
            if value is not None:
                roles[value] = _both(role, roles[value]) if value in roles else role
    return roles


def _both(one: Role, other: Role) -> Role:
    """Kinds are listed from the strictest."""
    first, second = sorted((one, other), key=lambda role: role.kind.value)
    if not second.limits or (first.limits, first.axis) == (second.limits, second.axis):
        return first
    return Role(first.kind, tuple(dict.fromkeys((*first.limits, *second.limits))))


def _passed_on(node: ir.Node, roles: dict[ir.Value, Role]) -> list[tuple[ir.Value | None, Role]]:
    wanted = [roles[output] for output in node.outputs if output in roles]
    if node.op_type not in _SAME_ELEMENTS:
        is_index = any(role.limits or role.kind is Kind.OFFSET for role in wanted)
        computes_index = is_index and node.op_type in ("Add", "Mul", "Sub")
        return [(value, Role(Kind.OFFSET)) for value in node.inputs if computes_index]
    sources = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    return [
        (value, replace(role, axis=_axis_before(node, role.axis))) for value in sources for role in wanted
    ]


def _axis_before(node: ir.Node, axis: int | None) -> int | None:
    if axis is not None and node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return order[axis] if order else -1 - axis
    return axis if node.op_type in ("Cast", "Identity") else None


def _demands(node: ir.Node, shapes: ShapeAnalysis) -> list[tuple[ir.Value | None, Role]]:
    op, inputs = node.op_type, node.inputs
    by_position = {at: Role(kind) for kind, ops in _KINDS.items() for at in ops.get(op, ())}
    if (target := truncates(node, shapes)) is not None and not target.is_signed():
        by_position[0] = Role(Kind.POSITIVE)
    if op == "Mod" and _is_float(node.outputs[0], shapes):
        by_position = dict.fromkeys((0, 1), Role(Kind.SPECIAL))
    if limits := index_limits(node, shapes):
        kind = Kind.DISTINCT_INDEX if op.startswith("Scatter") else Kind.INDEX
        by_position[1] = Role(kind, limits, -1 if op.endswith("ND") else None)
    data = shapes.shape(inputs[0]) if inputs and inputs[0] is not None else Unknown("no data")
    if not isinstance(data, Unknown):
        rank = (Expr.of(len(data)),)
        if op.startswith("Reduce") or op in _AXES:
            by_position[_AXES.get(op, 1)] = Role(Kind.AXES, rank)
        elif op == "Unsqueeze":
            by_position[1] = Role(Kind.NEW_AXES, rank)
        elif op.endswith("Loss") and len(data) > 1:
            by_position[1] = Role(Kind.LABEL, (data[1],))
    if terms := _terms(node, shapes):
        by_position[1] = Role(Kind.SUMMED, terms=terms)
    return [(inputs[at], role) for at, role in by_position.items() if at < len(inputs)]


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


def _is_float(value: ir.Value, shapes: ShapeAnalysis) -> bool:
    dtype = shapes.dtype(value)
    return not isinstance(dtype, Unknown) and dtype.is_floating_point()


def _terms(node: ir.Node, shapes: ShapeAnalysis) -> int | None:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.inputs[1] is None:
        return None
    shape = shapes.shape(node.inputs[1])
    if isinstance(shape, Unknown) or not shape:
        return None
    dims = [dim.constant or 1 for dim in shape]
    if node.op_type == "Conv":
        return math.prod(dims[1:])
    if node.op_type == "ConvTranspose":
        return dims[0] * math.prod(dims[2:])
    transposed = node.attributes.get_int("transB", 0)
    return dims[-1] if len(dims) == 1 or transposed else dims[-2]
