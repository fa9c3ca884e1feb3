"""The forms of an op that IREE gets wrong or lacks, though it compiles the op's others."""

from collections.abc import Callable

import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.shapes import ShapeAnalysis, Unknown

Rule = Callable[[ir.Node, ShapeAnalysis], str | None]

_FLOAT32_FUNCTIONS = ("Acos", "Asin", "Atan", "Cos", "Erf", "Gelu", "Mish", "Mod", "Sin", "Tan", "Tanh")


def weak_form(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    """Why `node` is one, or None. Its types and ranks must be known."""
    rule = None if node.domain else _RULES.get(node.op_type)
    return rule(node, shapes) if rule else None


def _operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _dtype(node: ir.Node, shapes: ShapeAnalysis, position: int = 0) -> ir.DataType:
    value = node.inputs[position]
    assert value is not None
    dtype = shapes.dtype(value)
    assert not isinstance(dtype, Unknown)
    return dtype


def _in_float64(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    return f"IREE has no {node.op_type} for float64" if _dtype(node, shapes) == ir.DataType.DOUBLE else None


def _pow(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    base, exponent = _dtype(node, shapes), _dtype(node, shapes, 1)
    if base.is_floating_point() or exponent.is_integer():
        return None
    known = constant_of(node.inputs[1]) if node.inputs[1] is not None else None
    is_whole = known is not None and known.size == 1 and float(known.numpy().item()).is_integer()
    return None if is_whole else "IREE cannot raise an integer to a power that may be a fraction"


def _log_sum_exp(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    is_integer = _dtype(node, shapes).is_integer()
    return "onnxruntime rounds each term of ReduceLogSumExp on integers" if is_integer else None


def _pool(node: ir.Node, _shapes: ShapeAnalysis) -> str | None:
    is_same = node.attributes.get_string("auto_pad", "").startswith("SAME")
    if is_same and max(node.attributes.get_ints("dilations", [1])) > 1:
        return "onnxruntime pads a dilated pool otherwise than the standard does"
    if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        return "IREE counts the indices of MaxPool from the start of each channel, not of the tensor"
    return None


def _resize(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    is_exact = (
        node.attributes.get_string("mode", "nearest") == "nearest" or _dtype(node, shapes).is_floating_point()
    )
    return None if is_exact else "onnxruntime rounds a Resize that interpolates integers in several ways"


def _scatter(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    reduction = node.attributes.get_string("reduction", "none")
    if reduction in ("max", "min") and (node.op_type != "ScatterND" or not _dtype(node, shapes).is_signed()):
        return f"IREE has no {node.op_type} with the reduction {reduction} for this type"
    return None


def _loop(node: ir.Node, _shapes: ShapeAnalysis) -> str | None:
    body = node.attributes["body"].as_graph()
    first, again = _operand(node, 1), _before_copies(body.outputs[0])
    if (first is None or _is_true(first)) and (again is body.inputs[1] or _is_true(again)):
        return None
    return "IREE ignores the condition of a Loop, and always runs it to its count"


def _before_copies(value: ir.Value) -> ir.Value:
    while (
        (node := value.producer()) is not None and node.op_type == "Identity" and node.inputs[0] is not None
    ):
        value = node.inputs[0]
    return value


def _is_true(value: ir.Value) -> bool:
    known = constant_of(_before_copies(value))
    return known is not None and bool(known.numpy().all())


def _scan(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    names = (f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions"))
    if stated := next((name for name in names if any(node.attributes.get_ints(name, ()))), None):
        return f"IREE ignores the {stated} of Scan"
    states = len(node.inputs) - (node.attributes.get_int("num_scan_inputs") or 0)
    for place, value in enumerate(node.inputs):
        shape = () if value is None else shapes.shape(value)
        if isinstance(shape, Unknown) or any(dim.constant is None for dim in shape[place >= states :]):
            return "IREE takes a dynamic dim in the state or the rows of a Scan for 1"
    return None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_FLOAT32_FUNCTIONS, _in_float64),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    "Loop": _loop,
    "Pow": _pow,
    "ReduceLogSumExp": _log_sum_exp,
    "Resize": _resize,
    "Scan": _scan,
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
}
