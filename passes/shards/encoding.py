"""Attributes, tensors and types as canonical protobuf bytes, free of users' text."""

import functools
from collections.abc import Hashable, Iterable

import onnx
import onnx_ir as ir

_Type = ir.AttributeType
_WHOLE_OR_TEXT = (_Type.INT, _Type.STRING)
_GRAPHS = (_Type.GRAPH, _Type.GRAPHS)


def serialised(proto: onnx.AttributeProto | onnx.ModelProto | onnx.TypeProto) -> bytes:
    return bytes(proto.SerializeToString(deterministic=True))


def plain_attributes(node: ir.Node) -> tuple[bytes, ...]:
    """A node's attributes by name, bodies and references aside."""
    attributes = node.attributes
    if not attributes:
        return ()
    return tuple(
        attribute_bytes(name, attribute)
        for name, attribute in sorted(attributes.items())
        if attribute.type not in _GRAPHS and not attribute.is_ref()
    )


def attribute_bytes(name: str, attribute: ir.Attr) -> bytes:
    kind, value = attribute.type, attribute.value
    if kind in _WHOLE_OR_TEXT:
        return _remembered(name, kind, value)
    if kind == _Type.INTS:
        return _remembered(name, kind, tuple(value))
    proto = onnx.AttributeProto(name=name, type=kind.value)  # type: ignore[arg-type]
    if kind == _Type.FLOAT:  # Never remembered: Python takes 0.0 and -0.0 for one key.
        proto.f = value
    elif kind == _Type.TENSOR:
        proto.t.CopyFrom(tensor_proto(value))
    elif kind == _Type.TENSORS:
        proto.tensors.extend(map(tensor_proto, value))
    elif kind == _Type.TYPE_PROTO:
        proto.tp.CopyFrom(anonymous_type(value.type, value.shape))
    elif kind == _Type.TYPE_PROTOS:
        proto.type_protos.extend(anonymous_type(each.type, each.shape) for each in value)
    else:
        proto = ir.serde.serialize_attribute(ir.Attr(name, kind, value))
    return serialised(proto)


@functools.lru_cache(maxsize=4096)
def _remembered(name: str, kind: ir.AttributeType, value: Hashable) -> bytes:
    return serialised(ir.serde.serialize_attribute(ir.Attr(name, kind, value)))


def tensor_data(tensor: ir.TensorProtocol) -> bytes | tuple[bytes, ...]:
    """A tensor's elements, the same however the file stored them."""
    if tensor.dtype == ir.DataType.STRING:
        return tuple(ir.serde.serialize_tensor(tensor).string_data)
    return tensor.tobytes() if tensor.size else b""


def tensor_proto(tensor: ir.TensorProtocol) -> onnx.TensorProto:
    return packed_tensor(int(tensor.dtype), tensor.shape.numpy(), tensor_data(tensor))


def packed_tensor(dtype: int, dims: Iterable[int], data: bytes | tuple[bytes, ...]) -> onnx.TensorProto:
    if isinstance(data, bytes):
        return onnx.TensorProto(data_type=dtype, dims=dims, raw_data=data)
    return onnx.TensorProto(data_type=dtype, dims=dims, string_data=data)


def anonymous_type(kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> onnx.TypeProto:
    """A declared type without its dim names and denotations; empty if none was declared."""
    proto = onnx.TypeProto()
    if kind is None:
        return proto
    inner = proto
    while isinstance(kind, ir.SequenceType | ir.OptionalType):
        inner = (inner.sequence_type if isinstance(kind, ir.SequenceType) else inner.optional_type).elem_type
        kind = kind.elem_type
    tensor = inner.sparse_tensor_type if isinstance(kind, ir.SparseTensorType) else inner.tensor_type
    tensor.elem_type = int(kind.dtype or 0)
    if shape is not None:
        tensor.shape.SetInParent()
        for size in shape:
            dim = tensor.shape.dim.add()
            if isinstance(size, int):
                dim.dim_value = size
    return proto
