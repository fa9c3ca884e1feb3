"""Refuses a graph that no runtime could run, before any pass trips over it."""

import onnx
import onnx_ir as ir

from passes.graph.edges import GraphError
from passes.ops import Trait, record_of


def validate(model: ir.Model) -> None:
    """Raises GraphError for a value that nothing makes, and for a standard op that is unknown or misused."""
    schemas: dict[str, onnx.defs.OpSchema] = {}
    opset = model.opset_imports.get("", 0)
    for node in model.graph.all_nodes():
        where = f'node "{node.name}" ({node.op_type})' if node.name else f"an unnamed {node.op_type} node"
        _require_readable(node, where)
        for value in node.inputs:
            if value is not None and not _is_defined(value):
                raise GraphError(f'{where} reads "{value.name}", which nothing makes')
        if node.domain or node.op_identifier() in model.functions or record_of(node).has(Trait.ANY_OPSET):
            continue
        if node.op_type not in schemas:
            if not onnx.defs.has(node.op_type, opset, ""):
                raise GraphError(f"{where}: opset {opset} has no such op")
            schemas[node.op_type] = onnx.defs.get_schema(node.op_type, opset, "")
        schema = schemas[node.op_type]
        if (
            not schema.min_input <= len(node.inputs) <= schema.max_input
            or len(node.outputs) < schema.min_output
        ):
            raise GraphError(f"{where} cannot have {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    for value in model.graph.outputs:
        if not _is_defined(value):
            raise GraphError(f'nothing makes the output "{value.name}"')


def _require_readable(node: ir.Node, where: str) -> None:
    # protobuf hands over a string that is not UTF-8 as bytes.
    values = (value for value in (*node.inputs, *node.outputs) if value is not None)
    texts: list[object] = [node.op_type, node.domain, node.name, *node.attributes, *(v.name for v in values)]
    if any(isinstance(text, bytes) for text in texts):
        raise GraphError(f"{where} has a name that is not UTF-8")
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.UNDEFINED:
            raise GraphError(f'{where}: attribute "{name}" has no type')
    if node.op_type == "Constant" and not node.domain:
        known = onnx.defs.get_schema("Constant").attributes
        held = [(name, attribute.type.value) for name, attribute in node.attributes.items()]
        if len(held) != 1 or held[0] not in [(name, each.type.value) for name, each in known.items()]:  # type: ignore[attr-defined]
            raise GraphError(f"{where} must have one attribute, which holds its value")


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()
