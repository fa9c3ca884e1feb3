"""onnxruntime's answers for a shard, on inputs for which ONNX defines one."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from passes.shapes import ShapeAnalysis, Unknown
from workers.check.compare import Array
from workers.check.exact_products import make_products_exact
from workers.check.roles import truncates


def element_types(model: ir.Model, shapes: ShapeAnalysis) -> dict[str, ir.DataType]:
    """By name, for the main graph's tensors."""
    graph = model.graph
    values = [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]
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
        make_products_exact(proto.graph, element_types(model, shapes))
        self._reference = Reference(proto.SerializeToString(), threads=threads)

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Raises OnnxRuntimeError if the inputs are not valid."""
        results = self._reference.run(feeds)
        for floats, (low, high) in zip(results[self._outputs :], self._ranges, strict=True):
            if not np.all((floats > low) & (floats < high)):
                raise OnnxRuntimeError("a float is cast to an integer type that cannot hold it")
        return results[: self._outputs]
