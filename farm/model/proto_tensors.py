"""Finds the tensors of a model that has been parsed whole."""

from collections.abc import Iterator

import onnx

from farm_runtime.bundle.nodes import all_nodes


def tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        for held in node.attribute:
            yield from (held.t, *held.tensors)
            yield from (tensor for body in (held.g, *held.graphs) for tensor in body.initializer)
