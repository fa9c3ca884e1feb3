"""Walks a parsed ONNX model, without importing onnx."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx


def bodies_of(node: "onnx.NodeProto") -> list["onnx.GraphProto"]:
    return [body for held in node.attribute for body in graphs_in(held)]


def graphs_in(attribute: "onnx.AttributeProto") -> list["onnx.GraphProto"]:
    return [*([attribute.g] if attribute.HasField("g") else []), *attribute.graphs]


def all_nodes(model: "onnx.ModelProto") -> Iterator["onnx.NodeProto"]:
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        node = pending.pop()
        yield node
        pending += [inner for body in bodies_of(node) for inner in body.node]


def tensors_of(model: "onnx.ModelProto") -> Iterator["onnx.TensorProto"]:
    yield from model.graph.initializer
    attributes = [each for function in model.functions for each in function.attribute_proto]
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        attributes += [each for node in nodes for each in node.attribute]
    while attributes:
        attribute = attributes.pop()
        yield from (attribute.t, *attribute.tensors)
        for body in graphs_in(attribute):
            yield from body.initializer
            attributes += [each for node in body.node for each in node.attribute]
