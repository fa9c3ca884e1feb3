"""`onnx_ir` has no type for maps, which scikit-learn's exports use. Such a type is kept as metadata instead."""

import onnx
import onnx_ir as ir

_KEY = "farm.map_type"


def holds_map(kind: onnx.TypeProto) -> bool:
    while (outer := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, outer).elem_type
    return kind.HasField("map_type")


def set_maps_aside(graph: onnx.GraphProto) -> None:
    """Lets `onnx_ir` read the graph."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        if holds_map(value.type):
            value.metadata_props.add(key=_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def map_type(value: ir.Value) -> onnx.TypeProto | None:
    stored = value.metadata_props.get(_KEY)
    return None if stored is None else onnx.TypeProto.FromString(bytes.fromhex(stored))
