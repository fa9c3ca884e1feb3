"""Walks a parsed ONNX model, without importing onnx."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx


def all_nodes(model: "onnx.ModelProto") -> Iterator["onnx.NodeProto"]:
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        node = pending.pop()
        yield node
        pending += [
            inner for held in node.attribute for body in (held.g, *held.graphs) for inner in body.node
        ]
