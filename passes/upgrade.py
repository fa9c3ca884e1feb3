"""Upgrades an old opset with onnx's converter, and mends what the converter changes the meaning of."""

import onnx
import onnx_ir as ir

OLDEST_OPSET = 17
"""IREE's importer refuses many ops of older ones."""


def upgrade_opset(model: ir.Model) -> ir.Model:
    """Functions must be inlined first. A model that the converter cannot take is returned as it is."""
    opset = model.opset_imports.get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET:
        return model
    try:
        converted = onnx.version_converter.convert_version(ir.serde.serialize_model(model), OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return model
    upgraded = ir.serde.deserialize_model(converted)
    marks = {node.outputs[0].name: node.metadata_props for node in model.graph if node.metadata_props}
    for node in upgraded.graph.all_nodes():
        node.metadata_props.update(marks.get(node.outputs[0].name, {}))
        if node.op_type == "Resize" and opset < 11:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    return upgraded
