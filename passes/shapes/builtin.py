"""For ops that have no rule here: ONNX's own inference or the runtime's, one node at a time."""

from dataclasses import replace

import onnx
import onnx_ir as ir

from passes.graph.edges import bodies
from passes.shapes.call import Call, describe
from passes.shapes.foreign import Runtime
from passes.symbolic.info import Info, Result

_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)
_IR_VERSION = 10
_READ_OTHERWISE = frozenset(
    {
        *(
            "ArrayFeatureExtractor",
            "FeatureVectorizer",
            "LinearClassifier",
            "LinearRegressor",
            "SVMClassifier",
        ),
        *("SVMRegressor", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
        *("StringNormalizer", "TfIdfVectorizer"),
    }
)
"""onnxruntime sizes their results by rules of its own, and gives a lone row another rank."""
_DECLARING = ("Optional", "SequenceMap")
"""ONNX's inference repeats what their attributes declare, which nothing enforces."""


def infer(call: Call, reason: str, runtime: Runtime | None = None) -> list[Result]:
    """`reason` is given for each rank that stays unknown."""
    if _schema(call) is None:
        types = runtime and _ask_runtime(call, runtime)
        if not types:
            return declared(call, reason, trust_rank=runtime is None)
    else:
        types = _ask_onnx(_as_onnxruntime_reads(call), with_shapes=True) or _ask_onnx(call, with_shapes=False)
    if types is None:
        return declared(call, reason)
    results = [_result(call, proto, reason) for proto in types]
    if call.op in _READ_OTHERWISE:
        is_batch = len(call.input(0).shape or ()) == 2
        return [
            _only_rank(result) if is_batch else result._replace(shape=None, reason=reason)
            for result in results
        ]
    if call.op in _DECLARING and call.attributes:
        return [result._replace(container=without_shapes(result.container)) for result in results]
    return results


def _only_rank(result: Result) -> Result:
    return result if result.shape is None else result._replace(shape=[None] * len(result.shape))


def _as_onnxruntime_reads(call: Call) -> Call:
    """The standard ignores SplitToSequence's `keepdims` beside any `split`; onnxruntime only beside a list."""
    if call.op != "SplitToSequence" or call.attr("keepdims", 1) or not call.has(1) or call.input(1).shape:
        return call
    data = call.input(0) if call.input(1).shape == () else replace(call.input(0), shape=None)
    return Call(call.node, call.opset, call.attributes, [data], call.symbols)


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


def _lone_node(call: Call) -> tuple[onnx.NodeProto, dict[str, Info]] | None:
    """The node and its operands, under new names. None if the type of an operand is unknown."""
    operands = {f"in{index}": info for index, info in enumerate(call.inputs) if info is not None}
    if any(info.dtype is None and info.container is None for info in operands.values()):
        return None
    node = onnx.NodeProto(op_type=call.op, domain=call.node.domain)
    node.input.extend("" if info is None else f"in{index}" for index, info in enumerate(call.inputs))
    node.output.extend(f"out{index}" for index in range(len(call.node.outputs)))
    for name, attribute in call.attributes.items():
        node.attribute.append(ir.serde.serialize_attribute(attribute))
        node.attribute[-1].name = name
    return node, operands


def _ask_runtime(call: Call, runtime: Runtime) -> list[onnx.TypeProto] | None:
    if bodies(call.node) or (lone := _lone_node(call)) is None:
        return None
    node, operands = lone
    model = onnx.ModelProto(
        ir_version=_IR_VERSION, opset_import=[onnx.helper.make_opsetid(node.domain, call.opset)]
    )
    model.graph.node.append(node)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    for name, info in operands.items():
        if (tensor := _tensor(info)) is None:
            model.graph.input.add(name=name, type=_type(call, info, with_shape=True))
        else:
            tensor.name = name
            model.graph.initializer.append(tensor)
    return runtime(model)


def _ask_onnx(call: Call, with_shapes: bool) -> list[onnx.TypeProto] | None:
    if (schema := _schema(call)) is None or (lone := _lone_node(call)) is None:
        return None
    node, operands = lone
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
