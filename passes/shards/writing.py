"""Writes an outline as an ONNX model."""

from collections.abc import Iterable, Sequence

import onnx

from passes.shapes import Facts
from passes.shards.baking import Baked
from passes.shards.encoding import packed_tensor, serialised
from passes.shards.outline import FUNCTION_DOMAIN, Outline, OutlineBody, OutlineFunction, OutlineNode

# The first with function overloads and 4-bit types. A newer opset may ask for a later one.
_IR_VERSION = 10

Boundary = Facts | bytes
"""What is known of a value at a cut: its facts, or failing those a serialised TypeProto."""


def write_model(
    outline: Outline,
    baked: Baked,
    inputs: Sequence[Boundary],
    parameters: dict[int, Facts],
    outputs: Sequence[Boundary],
) -> bytes:
    """`parameters` has the facts of each slot that is not baked."""
    opsets = _opsets(outline.opsets)
    ir_version = max(_IR_VERSION, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets)
    graph = model.graph
    graph.name = "shard"
    for prefix, boundary in (("x", inputs), ("p", parameters.values())):
        graph.input.extend(_value_info(f"{prefix}{i}", known) for i, known in enumerate(boundary))
    graph.output.extend(_value_info(f"y{i}", known) for i, known in enumerate(outputs))
    writer = _ShardWriter(outline, baked, {f"c{slot}": f"p{i}" for i, slot in enumerate(parameters)})
    writer.add_steps(graph, outline.steps)
    for i, node in enumerate(graph.node):
        node.name = f"n{i}"
    for i, function in enumerate(outline.functions):
        writer.fill_function(model.functions.add(name=f"f{i}", domain=FUNCTION_DOMAIN), function)
    return serialised(model)


class _ShardWriter:
    def __init__(self, outline: Outline, baked: Baked, parameter_names: dict[str, str]) -> None:
        self._parameter_names = parameter_names
        self._baked = {f"c{i}": (outline.slots[i], data) for i, data in baked.items()}

    def add_steps(self, graph: onnx.GraphProto, steps: tuple[OutlineNode, ...]) -> None:
        for step in steps:
            # In the graph that reads it, since shape inference in a body cannot see outer data.
            for name in filter(self._baked.__contains__, step.operands):
                slot, data = self._baked[name]
                graph.initializer.append(packed_tensor(slot.dtype, slot.dims, data))
                graph.initializer[-1].name = name
            self._fill_node(graph.node.add(), step)

    def fill_function(self, proto: onnx.FunctionProto, function: OutlineFunction) -> None:
        proto.input.extend(name for name, _ in function.body.inputs)
        proto.output.extend(name for name, _ in function.body.outputs)
        proto.opset_import.extend(_opsets(function.opsets))
        for i, default in enumerate(function.defaults):
            if default:
                proto.attribute_proto.add().ParseFromString(default)
            else:
                proto.attribute.append(f"a{i}")
        for step in function.body.steps:
            self._fill_node(proto.node.add(), step)

    def _fill_node(self, node: onnx.NodeProto, step: OutlineNode) -> None:
        domain, _, node.op_type = step.op.rpartition("::")
        if domain:
            node.domain = domain
        node.input.extend(self._parameter_names.get(name, name) for name in step.operands)
        node.output.extend(step.results)
        for plain in step.attributes:
            node.attribute.add().ParseFromString(plain)
        for name, kind, target in step.references:
            node.attribute.add(name=name, type=kind, ref_attr_name=target)
        for name, kind, bodies in step.bodies:
            attribute = node.attribute.add(name=name, type=kind)
            for body in bodies:
                self._fill_body(attribute.g if kind == attribute.GRAPH else attribute.graphs.add(), body)

    def _fill_body(self, graph: onnx.GraphProto, body: OutlineBody) -> None:
        graph.name = "body"
        graph.input.extend(_value_info(name, declared) for name, declared in body.inputs)
        graph.output.extend(_value_info(name, declared) for name, declared in body.outputs)
        self.add_steps(graph, body.steps)


def _opsets(versions: Iterable[tuple[str, int]]) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(domain, version) for domain, version in versions]


def _value_info(name: str, known: Boundary) -> onnx.ValueInfoProto:
    if isinstance(known, Facts):
        dims = [int(dim) if dim.isdigit() else dim for dim in known.shape]
        return onnx.helper.make_tensor_value_info(name, known.dtype, dims)
    info = onnx.ValueInfoProto(name=name)
    if known:
        info.type.ParseFromString(known)
    return info
