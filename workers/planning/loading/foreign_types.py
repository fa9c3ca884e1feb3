"""Asks onnxruntime what its own ops return."""

import re

import onnx
import onnx.parser


def output_types(model: onnx.ModelProto) -> list[onnx.TypeProto] | None:
    """Element types and ranks. None if onnxruntime refuses the model."""
    from farm_runtime.engines.reference import OnnxRuntimeError, Reference

    try:
        stated = Reference(model.SerializeToString(), threads=1).output_types
    except OnnxRuntimeError:
        return None
    # It lists no dims both for a scalar and for an unknown rank, so that counts as unknown.
    return [_parsed(name, len(dims) if name.startswith("tensor") else 0) for name, dims in stated]


def _parsed(name: str, rank: int) -> onnx.TypeProto:
    text = re.sub(r"tensor\((\w+)\)", lambda match: f"{match[1].lower()}[{','.join('?' * rank)}]", name)
    kind: onnx.TypeProto = onnx.parser.parse_graph(f"g ({text} value) => () {{}}").input[0].type
    return kind
