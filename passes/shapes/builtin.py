"""ONNX's own inference, one node at a time, for ops that have no rule here."""

import onnx
import onnx_ir as ir

from passes.shapes.call import Call, describe
from passes.shapes.info import Info, Result

_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def infer(call: Call, reason: str) -> list[Result]:
    """`reason` is given for each rank that stays unknown."""
    types = _ask_onnx(call, with_shapes=True) or _ask_onnx(call, with_shapes=False)
    if types is None:
        return declared(call, reason, trust_rank=_schema(call) is None)
    return [_result(call, proto, reason) for proto in types]


def infer_dtypes(call: Call, reason: str) -> list[Result]:
    types = _ask_onnx(call, with_shapes=False)
    if types is None:
        return declared(call, reason)
    return [_result(call, proto, reason)._replace(shape=None) for proto in types]


def declared(call: Call, reason: str, trust_rank: bool = False) -> list[Result]:
    """The last resort: the dtypes that the model declares, and for an op that nobody knows, the ranks."""
    call.reusable = False
    return [
        Result(
            value.dtype if isinstance(value.type, ir.TensorType) else None,
            [None] * len(value.shape)
            if trust_rank and value.shape is not None and isinstance(value.type, ir.TensorType)
            else None,
            reason=reason,
        )
        for value in call.node.outputs
    ]


def _schema(call: Call) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(call.op, call.opset, call.node.domain)
    except onnx.defs.SchemaError:
        return None


def _ask_onnx(call: Call, with_shapes: bool) -> list[onnx.TypeProto] | None:
    schema = _schema(call)
    operands = {f"in{index}": info for index, info in enumerate(call.inputs) if info is not None}
    if schema is None or any(info.dtype is None and info.container is None for info in operands.values()):
        return None
    node = onnx.NodeProto(op_type=call.op, domain=call.node.domain)
    node.input.extend("" if info is None else f"in{index}" for index, info in enumerate(call.inputs))
    node.output.extend(f"out{index}" for index in range(len(call.node.outputs)))
    for name, attribute in call.attributes.items():
        node.attribute.append(ir.serde.serialize_attribute(attribute))
        node.attribute[-1].name = name
    types = {name: _type(call, info, with_shapes) for name, info in operands.items()}
    data = {name: t for name, info in operands.items() if with_shapes and (t := _tensor(info)) is not None}
    opsets = [onnx.helper.make_opsetid(call.node.domain, call.opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    except _REFUSALS:
        return None
    found = [inferred.get(name, onnx.TypeProto()) for name in node.output]
    return found if any(proto.WhichOneof("value") for proto in found) else None


def _type(call: Call, info: Info, with_shape: bool) -> onnx.TypeProto:
    if info.container is not None:
        proto: onnx.TypeProto = onnx.TypeProto.FromString(info.container)
        return proto
    if info.shape is None or not with_shape:
        return onnx.helper.make_tensor_type_proto(info.dtype or 0, None)
    call.symbols.printed.update((str(dim), dim) for dim in info.shape)
    dims = [str(dim) if dim.constant is None else dim.constant for dim in info.shape]
    return onnx.helper.make_tensor_type_proto(info.dtype or 0, dims)


def _tensor(info: Info) -> onnx.TensorProto | None:
    array = info.array()
    return None if array is None else onnx.numpy_helper.from_array(array)


def _result(call: Call, proto: onnx.TypeProto, reason: str) -> Result:
    if not proto.WhichOneof("value"):
        return Result(None, None, reason=reason)
    if not proto.HasField("tensor_type"):
        reason = f"{describe(call.node)} does not make a tensor"
        return Result(None, None, reason=reason, container=proto.SerializeToString())
    tensor = proto.tensor_type
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Result(dtype, None, reason=reason)
    printed = call.symbols.printed
    dims = [d.dim_value if d.HasField("dim_value") else printed.get(d.dim_param) for d in tensor.shape.dim]
    return Result(dtype, dims)


def without_shapes(container: bytes | None) -> bytes | None:
    """The type of a sequence or optional, saying nothing of its tensors' shapes."""
    if container is None:
        return None
    proto = inner = onnx.TypeProto.FromString(container)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bytes(proto.SerializeToString())
