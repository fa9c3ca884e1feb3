"""Gives a loaded skeleton its tensors back, and keeps account of those that the passes read."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from passes.graph.withheld import Withheld
from workers.planning.loading.settings import settings_of
from workers.planning.protocol.given import LEARNT_ATTRIBUTES, ModelOutline

_LEARNT_LISTS = (ir.AttributeType.FLOATS, ir.AttributeType.STRINGS, ir.AttributeType.TENSOR)


@dataclass
class Reads:
    values: set[int] = field(default_factory=set)
    compared: set[int] = field(default_factory=set)
    has_weights: bool = False
    """Whether the plan may hold weights, or what was computed from them. Then it must not be cached."""


class Weight(ir.ExternalTensor, Withheld):
    """A tensor that stays out of the graph. A plan names it by its number."""

    def __init__(self, placeholder: ir.ExternalTensor, outline: ModelOutline, reads: Reads) -> None:
        dtype, shape = placeholder.dtype, placeholder.shape
        super().__init__(placeholder.location, None, None, dtype, shape=shape, name=placeholder.name)
        self.number = int(str(placeholder.location))
        self._outline, self._reads = outline, reads
        # Protobuf merges a message that is given twice, so the shape may not be the one that was checked.
        if (math.prod(shape.numpy()) * dtype.bitwidth + 7) // 8 != outline.length(self.number):
            raise ValueError(f'tensor "{self.name}" is given twice')

    def likeness(self) -> int:
        self._reads.compared.add(self.number)
        return self._outline.likeness(self.number)

    def tobytes(self) -> bytes:
        if self.shape.rank():
            self._reads.has_weights = True
        else:  # A scalar that every use of a shard shares is part of the code.
            self._reads.values.add(self.number)
        return self._outline.content(self.number, is_weight=bool(self.shape.rank()))

    def numpy(self) -> np.ndarray[Any, Any]:
        return onnx.numpy_helper.to_array(self._proto(self.tobytes()))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.asarray(self.numpy(), dtype)

    def revealed(self) -> ir.TensorProtocol:
        """As an ordinary tensor, on whose value the plan then rests."""
        self._reads.values.add(self.number)
        return ir.serde.TensorProtoTensor(self._proto(self._outline.content(self.number, is_weight=False)))

    def as_bytes(self) -> "Weight":
        shape = ir.Shape([self._outline.length(self.number)])
        bare = ir.ExternalTensor(self.location, None, None, ir.DataType.UINT8, shape=shape, name=self.name)
        return Weight(bare, self._outline, self._reads)

    def _proto(self, content: bytes) -> onnx.TensorProto:
        dims = self.shape.numpy()
        return onnx.TensorProto(name=self.name, data_type=int(self.dtype), dims=dims, raw_data=content)


class ModelConstants:
    def __init__(self, model: ir.Model, outline: ModelOutline) -> None:
        """Makes every placeholder of the model a `Weight`, in its functions too."""
        self.reads, self._outline = Reads(), outline

        def attached(tensor: Any) -> Any:
            if isinstance(tensor, ir.ExternalTensor):
                return Weight(tensor, outline, self.reads)
            if tensor.size:  # Of strings, or of a type that the skeleton does not know.
                self.reads.has_weights = True
            return tensor

        def attach(attributes: Any) -> None:
            for held in _tensor_attributes(attributes):
                attributes[held.name] = ir.AttrTensor(held.name, attached(held.value))
            for attribute in attributes.values():
                if attribute.value is not None and attribute.type == ir.AttributeType.GRAPH:
                    attach_within(attribute.value)
                elif attribute.value is not None and attribute.type == ir.AttributeType.GRAPHS:
                    for graph in attribute.value:
                        attach_within(graph)

        def attach_within(graph: ir.Graph) -> None:
            for value in graph.initializers.values():
                value.const_value = attached(value.const_value)
            for node in graph:
                attach(node.attributes)

        attach_within(model.graph)
        for function in model.functions.values():
            attach(function.attributes)
            attach_within(function.graph)

    def reveal(self, model: ir.Model) -> None:
        """Puts back the tensors that are no weights. Call it once the functions are inlined.

        If one cannot be read, the model is left as it was.
        """
        nodes = list(model.graph.all_nodes())
        self.reads.has_weights |= any(map(_holds_weights, nodes))
        settings = settings_of(model.graph, nodes)
        holders = [node for node in nodes if node.op_type != "Constant" or node.domain]
        holders += filter(None, (value.producer() for value in settings))
        held = [(node, each) for node in holders for each in _tensor_attributes(node.attributes)]
        with self._outline.gathering():
            attributes = [(node, each.name, _revealed(each.value)) for node, each in held]
            constants = [(value, _revealed(value.const_value)) for value in settings]
        for node, name, tensor in attributes:
            node.attributes[name] = ir.AttrTensor(name, tensor)
        for value, tensor in constants:
            value.const_value = tensor


def as_bytes(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A weight is not read."""
    return (
        tensor.as_bytes()
        if isinstance(tensor, Weight)
        else ir.tensor(np.frombuffer(tensor.tobytes(), np.uint8))
    )


def _revealed(tensor: Any) -> Any:
    return tensor.revealed() if isinstance(tensor, Weight) else tensor


def _tensor_attributes(attributes: Any) -> list[ir.Attr]:
    return [
        each
        for each in attributes.values()
        if each.type == ir.AttributeType.TENSOR and each.value is not None
    ]


def _holds_weights(node: ir.Node) -> bool:
    """Trees, linear models and encoders of labels keep theirs in attributes."""
    if node.domain == "ai.onnx.ml":
        return any(each.type in _LEARNT_LISTS for each in node.attributes.values())
    return any(name in node.attributes for name in LEARNT_ATTRIBUTES)
