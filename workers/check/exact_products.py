"""Makes onnxruntime's 8-bit products exact.

On x86 without VNNI it adds pairs of products with signed weights in 16 bits, which saturate. Right code would
then look wrong on those workers alone. With unsigned operands it is exact everywhere.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto, helper

# The places of each operand and of its zero point. The weight's come second, and a result's zero point last.
_OPERANDS = {
    "ConvInteger": ((0, 2), (1, 3)),
    "MatMulInteger": ((0, 2), (1, 3)),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "QLinearConv": ((0, 2), (3, 5)),
    "QLinearMatMul": ((0, 2), (3, 5)),
}
_RESULT_ZERO_POINT = 7


def make_products_exact(graph: onnx.GraphProto, types: Mapping[str, int]) -> None:
    """In place. Adding 128 to both an operand and its zero point leaves their difference as it was."""
    nodes = []
    for node in graph.node:
        places = _OPERANDS.get(node.op_type)
        is_signed = places and types.get(node.input[places[1][0]]) == TensorProto.INT8
        nodes += _unsigned(node, types) if is_signed else [node]
    if len(nodes) > len(graph.node):
        graph.MergeFrom(onnx.GraphProto(node=nodes))
        del graph.node[: -len(nodes)]


def _unsigned(node: onnx.NodeProto, types: Mapping[str, int]) -> list[onnx.NodeProto]:
    result, before, after = node.output[0], [], []
    signed = [pair for pair in _OPERANDS[node.op_type] if types.get(node.input[pair[0]]) == TensorProto.INT8]
    places = [place for pair in signed for place in pair]
    if node.op_type.startswith("QLinear") and types.get(result) == TensorProto.INT8:
        places.append(_RESULT_ZERO_POINT)
        node.output[0] = f"{result}.unsigned"
        after = _shifted(node.output[0], result, -128, TensorProto.INT8)
    node.input.extend([""] * (max(places) + 1 - len(node.input)))
    for place in places:
        source, node.input[place] = node.input[place], f"{result}.operand{place}"
        before += _shifted(source, node.input[place], 128, TensorProto.UINT8)
    return [*before, node, *after]


def _shifted(source: str, result: str, by: int, element_type: int) -> list[onnx.NodeProto]:
    """No source stands for 0."""
    step, wide, total = (f"{result}.{part}" for part in ("step", "wide", "total"))
    nodes = [
        helper.make_node("Constant", [], [step], value=helper.make_tensor(step, TensorProto.INT32, [], [by]))
    ]
    if source:
        nodes.append(helper.make_node("Cast", [source], [wide], to=TensorProto.INT32))
        nodes.append(helper.make_node("Add", [wide, step], [total]))
    return [*nodes, helper.make_node("Cast", [total if source else step], [result], to=element_type)]
