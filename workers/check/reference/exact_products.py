"""Makes onnxruntime's 8-bit products exact.

On x86 without VNNI it adds pairs of products with signed weights in 16 bits, which saturate. Right code would
then look wrong on those machines alone. With unsigned operands it is exact everywhere. And where MatMulNBits may
round its input to 8 bits, it does so on some CPUs only. QMoE does so unless its weights are computed.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto

from passes.ops import signature_of
from passes.ops.experts import PROJECTIONS
from passes.ops.record.signatures import Places, operand_at
from workers.check.reference.editing import Nodes, all_nodes, replace_nodes

_INT8_LEVEL = 4


def make_products_exact(graph: onnx.GraphProto, types: Mapping[str, int]) -> None:
    """In place. Adding 128 to both an operand and its zero point leaves their difference as it was."""
    replace_nodes(graph, lambda node: _unsigned(node, types) if may_saturate(node, types) else [node])
    replace_nodes(graph, _unrounded)
    for node in filter(may_round_input, all_nodes(graph)):
        next(each for each in node.attribute if each.name == "accuracy_level").i = 0


def may_round_input(node: onnx.NodeProto) -> bool:
    levels = (each.i for each in node.attribute if each.name == "accuracy_level")
    return node.op_type == "MatMulNBits" and next(levels, 0) == _INT8_LEVEL


def _unrounded(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if node.op_type != "QMoE":
        return [node]
    settings, before = {each.name: each.i for each in node.attribute}, Nodes(f"{node.output[0]}.weights")
    if settings.get("accuracy_level") == _INT8_LEVEL or settings.get("expert_weight_bits") == 8:
        for places in PROJECTIONS["QMoE"]:
            node.input[places.weights] = before.op("Identity", node.input[places.weights])
    return [*before, node]


def may_saturate(node: onnx.NodeProto, types: Mapping[str, int]) -> bool:
    found = signature_of(node)
    return found.is_product and _is_signed(node, found.operands[-1], types)


def _is_signed(node: onnx.NodeProto, places: Places, types: Mapping[str, int]) -> bool:
    """The zero point has the data's type, and is known even where the data comes from an op of unknown type."""
    data = node.output[0] if places.data is None else node.input[places.data]
    names = (data, operand_at(node.input, places.zero_point))
    return any(types.get(name or "") == TensorProto.INT8 for name in names)


def _unsigned(node: onnx.NodeProto, types: Mapping[str, int]) -> list[onnx.NodeProto]:
    found, result = signature_of(node), node.output[0]
    before, after = Nodes(f"{result}.operands"), Nodes(f"{result}.signed")
    signed = [each for each in (*found.operands, found.result) if each and _is_signed(node, each, types)]
    for places in signed:
        node.input.extend([""] * (places.zero_point + 1 - len(node.input)))
        for place in (places.data, places.zero_point):
            if place is not None:
                node.input[place] = _shifted(before, node.input[place], 128, TensorProto.UINT8)
    if found.result in signed:
        node.output[0] = f"{result}.unsigned"
        _shifted(after, node.output[0], -128, TensorProto.INT8, into=result)
    return [*before, node, *after]


def _shifted(nodes: Nodes, source: str, by: int, element_type: int, into: str | None = None) -> str:
    """No source stands for 0."""
    total = nodes.scalar(TensorProto.INT32, by)
    if source:
        total = nodes.op("Add", nodes.op("Cast", source, to=TensorProto.INT32), total)
    return nodes.op("Cast", total, to=element_type, into=into)
