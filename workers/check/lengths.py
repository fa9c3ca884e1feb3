"""Tells beforehand whether floats that become sizes, such as predicted durations, would ask for too much."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from farm_runtime.engines.reference import Reference
from passes.graph.edges import post_order
from passes.shapes import ShapeAnalysis
from workers.check.compare import Array
from workers.check.roles import truncates

LONGEST = 4096


class Lengths:
    def __init__(self, graph: bytes, model: ir.Model, shapes: ShapeAnalysis) -> None:
        """`model` is the loaded `graph`."""
        casts = [node.outputs[0] for node in model.graph if truncates(node, shapes)]
        early = [
            value for value in casts if not _follow_from_data(post_order([value], set(model.graph)), shapes)
        ]
        needed = {node.name for node in post_order(early, set(model.graph))}
        proto = onnx.load_from_string(graph)
        kept = [node for node in proto.graph.node if node.name in needed]
        proto.graph.ClearField("node")
        proto.graph.ClearField("output")
        proto.graph.node.extend(kept)
        proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in early)
        self._reference = Reference(proto.SerializeToString(), threads=1) if early else None

    def are_modest(self, feeds: Mapping[str, Array]) -> bool:
        lengths = self._reference.run(feeds) if self._reference else ()
        return all(np.all(np.abs(each.astype(np.float64)) <= LONGEST) for each in lengths)


def _follow_from_data(nodes: Sequence[ir.Node], shapes: ShapeAnalysis) -> bool:
    """Whether any of their results has a size that no input has."""
    dims = (dim for node in nodes for value in node.outputs for dim in shapes.info(value).shape or ())
    return any(symbol.source and symbol.source.producer() for dim in dims for symbol in dim.symbols())
