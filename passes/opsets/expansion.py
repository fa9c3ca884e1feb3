"""Replaces an op with the function body that ONNX's standard defines it by."""

import onnx
import onnx_ir as ir

from passes.graph.inlining import inline_functions
from passes.shapes import ShapeAnalysis, Unknown

_DOMAIN = "expanded"


def has_function_body(node: ir.Node, opset: int) -> bool:
    schema = _schema(node, opset)
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def expand_functions(model: ir.Model, shapes: ShapeAnalysis, nodes: list[ir.Node]) -> bool:
    """Expands `nodes` one level deep, and returns whether any had a body. The others stay as they are."""
    opset = model.opset_imports.get("", 0)
    bodies = [_body(node, opset, shapes) for node in nodes]
    for number, (node, body) in enumerate(zip(nodes, bodies, strict=True)):
        if body is None:
            continue
        body.domain, body.name = _DOMAIN, f"f{number}"
        # A body names every output that the op can have, and makes only those that this node has.
        del body.output[len(node.outputs) :]
        made = {name for inner in body.node for name in inner.output}
        for name in body.output:
            if name not in made:
                body.node.add(op_type="Identity", input=body.input[:1], output=[name])
        for imported in body.opset_import:
            imported.version = model.opset_imports.get(imported.domain, imported.version)
        function = ir.serde.deserialize_function(body)
        model.functions[function.identifier()] = function
        node.domain, node.op_type = body.domain, body.name
        model.opset_imports[_DOMAIN] = 1
    inline_functions(model)
    model.opset_imports.pop(_DOMAIN, None)
    return any(body is not None for body in bodies)


def _schema(node: ir.Node, opset: int) -> onnx.defs.OpSchema | None:
    known = not node.domain and onnx.defs.has(node.op_type, opset, "")
    return onnx.defs.get_schema(node.op_type, opset, "") if known else None


def _body(node: ir.Node, opset: int, shapes: ShapeAnalysis) -> onnx.FunctionProto | None:
    schema = _schema(node, opset)
    if schema is None:
        return None
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    plain = [version for version in schema.function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    typed = [v for v in schema.context_dependent_function_opset_versions if v <= opset]  # type: ignore[attr-defined]
    if typed:
        types = [_type(value, shapes).SerializeToString() for value in node.inputs]
        call = ir.serde.serialize_node(node).SerializeToString()
        packed = schema.get_context_dependent_function_with_opset_version(max(typed), call, types)  # type: ignore[attr-defined]
    elif plain:
        packed = schema.get_function_with_opset_version(max(plain))  # type: ignore[attr-defined]
    else:
        return None
    return onnx.FunctionProto.FromString(packed) if packed else None


def _type(value: ir.Value | None, shapes: ShapeAnalysis) -> onnx.TypeProto:
    if value is None or isinstance(dtype := shapes.dtype(value), Unknown):
        return onnx.TypeProto()
    shape = shapes.shape(value)
    return onnx.helper.make_tensor_type_proto(
        int(dtype), None if isinstance(shape, Unknown) else [dim.constant for dim in shape]
    )
