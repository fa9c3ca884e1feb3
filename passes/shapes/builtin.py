"""For ops that have no rule here: ONNX's own inference or the runtime's, one node at a time."""

import onnx
import onnx_ir as ir

from passes.graph.edges import bodies
from passes.ops.record.view import NodeView, describe
from passes.shapes.foreign import Runtime
from passes.symbolic.info import Info, Output

_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)
_IR_VERSION = 10


def infer(view: NodeView, reason: str, runtime: Runtime | None = None) -> list[Output]:
    """`reason` is given for each rank that stays unknown."""
    if _schema(view) is None:
        types = runtime and _ask_runtime(view, runtime)
        if not types:
            return view.declared(reason, trust_rank=runtime is None)
    else:
        types = _ask_onnx(view, with_shapes=True) or _ask_onnx(view, with_shapes=False)
    if types is None:
        return view.declared(reason)
    return [_result(view, proto, reason) for proto in types]


def infer_dtypes(view: NodeView, reason: str) -> list[Output]:
    types = _ask_onnx(view, with_shapes=False)
    if types is None:
        return view.declared(reason)
    return [_result(view, proto, reason)._replace(shape=None) for proto in types]


def _schema(view: NodeView) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(view.op, view.opset, view.node.domain)
    except onnx.defs.SchemaError:
        return None


def _lone_node(view: NodeView) -> tuple[onnx.NodeProto, dict[str, Info]] | None:
    """The node and its operands, under new names. None if the type of an operand is unknown."""
    operands = {f"in{index}": info for index, info in enumerate(view.inputs) if info is not None}
    if any(info.dtype is None and info.container is None for info in operands.values()):
        return None
    node = onnx.NodeProto(op_type=view.op, domain=view.node.domain)
    node.input.extend("" if info is None else f"in{index}" for index, info in enumerate(view.inputs))
    node.output.extend(f"out{index}" for index in range(len(view.node.outputs)))
    for name, attribute in view.attributes.items():
        node.attribute.append(ir.serde.serialize_attribute(attribute))
        node.attribute[-1].name = name
    return node, operands


def _ask_runtime(view: NodeView, runtime: Runtime) -> list[onnx.TypeProto] | None:
    if bodies(view.node) or (lone := _lone_node(view)) is None:
        return None
    node, operands = lone
    model = onnx.ModelProto(
        ir_version=_IR_VERSION, opset_import=[onnx.helper.make_opsetid(node.domain, view.opset)]
    )
    model.graph.node.append(node)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    for name, info in operands.items():
        if (tensor := _tensor(info)) is None:
            model.graph.input.add(name=name, type=_type(view, info, with_shape=True))
        else:
            tensor.name = name
            model.graph.initializer.append(tensor)
    return runtime(model)


def _ask_onnx(view: NodeView, with_shapes: bool) -> list[onnx.TypeProto] | None:
    if (schema := _schema(view)) is None or (lone := _lone_node(view)) is None:
        return None
    node, operands = lone
    types = {name: _type(view, info, with_shapes) for name, info in operands.items()}
    data = {name: t for name, info in operands.items() if with_shapes and (t := _tensor(info)) is not None}
    opsets = [onnx.helper.make_opsetid(view.node.domain, view.opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    except _REFUSALS:
        return None
    found = [inferred.get(name, onnx.TypeProto()) for name in node.output]
    return found if any(proto.WhichOneof("value") for proto in found) else None


def _type(view: NodeView, info: Info, with_shape: bool) -> onnx.TypeProto:
    if info.container is not None:
        proto: onnx.TypeProto = onnx.TypeProto.FromString(info.container)
        return proto
    if info.shape is None or not with_shape:
        return onnx.helper.make_tensor_type_proto(info.dtype or 0, None)
    view.inferrer.symbols.printed.update((str(dim), dim) for dim in info.shape)
    dims = [str(dim) if dim.constant is None else dim.constant for dim in info.shape]
    return onnx.helper.make_tensor_type_proto(info.dtype or 0, dims)


def _tensor(info: Info) -> onnx.TensorProto | None:
    array = info.array()
    return None if array is None else onnx.numpy_helper.from_array(array)


def _result(view: NodeView, proto: onnx.TypeProto, reason: str) -> Output:
    if not proto.WhichOneof("value"):
        return Output(None, None, reason=reason)
    if not proto.HasField("tensor_type"):
        reason = f"{describe(view.node)} does not make a tensor"
        return Output(None, None, reason=reason, container=proto.SerializeToString())
    tensor = proto.tensor_type
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Output(dtype, None, reason=reason)
    printed = view.inferrer.symbols.printed
    dims = [d.dim_value if d.HasField("dim_value") else printed.get(d.dim_param) for d in tensor.shape.dim]
    return Output(dtype, dims)
