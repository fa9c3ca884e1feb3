"""onnxruntime's answers for a shard, on inputs for which ONNX defines one."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from passes.shapes import ShapeAnalysis, Unknown
from workers.check.compare import Array
from workers.check.exact_products import make_products_exact
from workers.check.paths import Choice, first_result
from workers.check.roles import truncates


def element_types(model: ir.Model, shapes: ShapeAnalysis) -> dict[str, ir.DataType]:
    """By name. No two values of a shard share one, even in different bodies."""
    graphs = [model.graph, *model.graph.subgraphs()]
    values = [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
    values += [value for graph in graphs for node in graph for value in node.outputs]
    types = {value.name: shapes.dtype(value) for value in values if value.name}
    return {name: dtype for name, dtype in types.items() if not isinstance(dtype, Unknown)}


class Oracle:
    def __init__(self, graph: bytes, model: ir.Model, shapes: ShapeAnalysis, threads: int) -> None:
        """`model` is `graph`, parsed."""
        proto = onnx.load_from_string(graph)
        self._outputs = len(proto.graph.output)
        self._ranges = []
        for node in model.graph:
            if (target := truncates(node, shapes)) is not None and node.inputs[0] is not None:
                watched = f"{node.outputs[0].name}.watched"
                to = int(ir.DataType.DOUBLE)
                proto.graph.node.append(
                    onnx.helper.make_node("Cast", [node.inputs[0].name or ""], [watched], to=to)
                )
                proto.graph.output.append(onnx.helper.make_tensor_value_info(watched, to, None))
                self._ranges.append((target.min - 1.0, target.max + 1.0))
        self._deciding = [first_result(node) for node in model.graph if node.op_type in ("If", "Where")]
        self._repeating = {
            (first_result(node), True) for node in model.graph if node.op_type in ("Loop", "Scan")
        }
        for node in model.graph:
            if node.op_type in ("If", "Where") and node.inputs[0] is not None:
                watched = f"{first_result(node)}.condition"
                proto.graph.node.append(
                    onnx.helper.make_node("Identity", [node.inputs[0].name or ""], [watched])
                )
                proto.graph.output.append(onnx.helper.make_tensor_value_info(watched, ir.DataType.BOOL, None))
        make_products_exact(proto.graph, element_types(model, shapes))
        self._reference = Reference(proto.SerializeToString(), threads=threads)

    def run(self, feeds: Mapping[str, Array]) -> tuple[list[Array], set[Choice]]:
        """Also returns the choices that the main graph may have taken. Raises OnnxRuntimeError for invalid inputs."""
        results = self._reference.run(feeds)
        watched = iter(results[self._outputs :])
        for (low, high), floats in zip(self._ranges, watched, strict=False):
            if not np.all((floats > low) & (floats < high)):
                raise OnnxRuntimeError("a float is cast to an integer type that cannot hold it")
        conditions = zip(self._deciding, watched, strict=True)
        taken = {(name, side) for name, held in conditions for side in (True, False) if (held == side).any()}
        return results[: self._outputs], taken | self._repeating
