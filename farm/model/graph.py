"""Turns a skeleton into a graph that the passes can work on."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from farm.model.skeleton import Extent, Skeleton
from farm.model.sparse import make_dense
from farm_runtime.errors import UsageError


class Weight(ir.ExternalTensor):
    """A tensor that stays in its file. It notes being read, since the plan then depends on its value."""

    def __init__(self, placeholder: ir.ExternalTensor, extents: Sequence[Extent], read: set[int]) -> None:
        super().__init__(
            placeholder.location,
            None,
            None,
            placeholder.dtype,
            shape=placeholder.shape,
            name=placeholder.name,
        )
        self.number = int(str(placeholder.location))
        self._extent, self._read = extents[self.number], read

    def tobytes(self) -> bytes:
        self._read.add(self.number)
        return self._extent.read()

    def numpy(self) -> np.ndarray[Any, Any]:
        tensor = onnx.TensorProto(data_type=int(self.dtype), dims=self.shape.numpy(), raw_data=self.tobytes())
        return onnx.numpy_helper.to_array(tensor)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.asarray(self.numpy(), dtype)


def parse(skeleton: Skeleton) -> onnx.ModelProto:
    name = skeleton.source.name
    try:
        proto = onnx.load_from_string(skeleton.graph)
    except DecodeError as error:
        raise UsageError(f"{name}: not an ONNX model, or a damaged one: {error}") from None
    if not proto.graph.output or not proto.opset_import:
        raise UsageError(f"{name}: not an ONNX model, or a damaged one: it has no outputs or no opset")
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    try:
        for graph in graphs:
            make_dense(graph)
            _require_sound(graph)
    except (TypeError, ValueError, LookupError) as error:
        raise UsageError(f"{name}: not an ONNX model, or a damaged one: {error}") from None
    for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        for imported in imports:
            imported.domain = "" if imported.domain == "ai.onnx" else imported.domain
    return proto


def attach_weights(model: ir.Model, extents: Sequence[Extent]) -> set[int]:
    """Returns a set that fills with the numbers of the weights that are read from then on."""
    read: set[int] = set()
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = Weight(value.const_value, extents, read)
        for node in graph:
            held = node.attributes.get("value") if node.op_type == "Constant" else None
            if held is not None and isinstance(held.value, ir.ExternalTensor):
                node.attributes["value"] = ir.AttrTensor("value", Weight(held.value, extents, read))
    return read


def _require_sound(graph: Any) -> None:
    """Protobuf hands back bytes for text that is not UTF-8, and does not know what a tensor should hold."""
    tensors = list(getattr(graph, "initializer", ()))
    texts = [tensor.name for tensor in tensors]
    for value in (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ():
        texts += [value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim)]
    for node in graph.node:
        texts += [node.op_type, node.name, node.domain, *node.input, *node.output]
        for attribute in node.attribute:
            texts.append(attribute.name)
            if attribute.type == attribute.TENSOR and not attribute.ref_attr_name:
                tensors.append(attribute.t)
            elif attribute.type == attribute.GRAPH:
                _require_sound(attribute.g)
    if broken := next((text for text in texts if isinstance(text, bytes)), None):
        raise ValueError(f"the name {broken!r} is not UTF-8")
    for tensor in tensors:
        if tensor.data_location != tensor.EXTERNAL and tensor.data_type != tensor.STRING:
            onnx.numpy_helper.to_array(tensor)


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield model.graph
    yield from model.graph.subgraphs()
