"""Parses a skeleton, and refuses one that the passes could not work on."""

from typing import Any

import onnx
from google.protobuf.message import DecodeError

from farm_runtime.errors import UsageError
from workers.planning.loading.inlined_size import TooLargeError, require_inlinable
from workers.planning.protocol.given import ModelOutline


def parse(outline: ModelOutline) -> onnx.ModelProto:
    """Its tensors of numbers are placeholders, which `ModelConstants` makes readable."""
    try:
        proto = onnx.load_from_string(outline.graph)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no outputs or no opset")
        for graph in (proto.graph, *proto.functions):
            _require_sound(graph, may_refer=isinstance(graph, onnx.FunctionProto))
        imports = [
            *proto.opset_import,
            *(each for function in proto.functions for each in function.opset_import),
        ]
        if any(isinstance(each.domain, bytes) or not 0 <= each.version < 2**31 for each in imports):
            raise ValueError("it imports an opset that cannot exist")
        if proto.functions:
            require_inlinable(proto)
    except TooLargeError as error:
        raise UsageError(f"{outline.name}: {error}") from None
    except (DecodeError, TypeError, ValueError, LookupError) as error:
        raise outline.damaged(str(error)) from None
    for imported in imports:
        imported.domain = "" if imported.domain == "ai.onnx" else imported.domain
    return proto


def _require_sound(graph: Any, *, may_refer: bool) -> None:
    """Protobuf hands back bytes for text that is not UTF-8, and does not know what a tensor should hold."""
    tensors = list(getattr(graph, "initializer", ()))
    texts = [tensor.name for tensor in tensors]
    for value in (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ():
        texts += [value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim)]
    for node in graph.node:
        texts += [node.op_type, node.name, node.domain, *node.input, *node.output]
        for attribute in node.attribute:
            texts.append(attribute.name)
            if attribute.ref_attr_name:
                if not may_refer:
                    raise ValueError(
                        f"attribute {attribute.name!r} refers to a function's, outside any function"
                    )
            elif attribute.type == attribute.TENSOR:
                tensors.append(attribute.t)
            elif attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                for body in (attribute.g, *attribute.graphs):
                    _require_sound(body, may_refer=may_refer)
    if broken := next((text for text in texts if isinstance(text, bytes)), None):
        raise ValueError(f"the name {broken!r} is not UTF-8")
    for tensor in tensors:
        if tensor.data_location != tensor.EXTERNAL and tensor.data_type != tensor.STRING:
            onnx.numpy_helper.to_array(tensor)
