"""What a shard is told of the values at its cuts."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from passes.graph.edges import constant_of, operands
from passes.graph.maps import holds_map, map_type
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards.encoding import anonymous_type, serialised
from passes.shards.writing import Boundary


class Boundaries:
    """Facts for tensors of known rank; for the rest the bare type, without which onnxruntime cannot load."""

    def __init__(self, model: ir.Model, shapes: ShapeAnalysis) -> None:
        self._model = model
        self._shapes = shapes
        self._types: dict[ir.Value, onnx.TypeProto] = {}

    def describe(
        self, values: Sequence[ir.Value], assuming: Mapping[str, Expr] | None = None
    ) -> tuple[Boundary, ...]:
        return tuple(
            facts if isinstance(facts, Facts) else serialised(self._type(value))
            for value, facts in zip(values, self._shapes.facts(values, assuming), strict=True)
        )

    def _type(self, value: ir.Value) -> onnx.TypeProto:
        """Goes back to values whose types are known, then forward by onnx's inference."""
        stack = [value]
        while stack:
            top = stack[-1]
            producer = top.producer()
            if top in self._types or self._recall(top) or producer is None:
                self._types.setdefault(stack.pop(), onnx.TypeProto())
            elif missing := [each for each in operands(producer) if each not in self._types]:
                stack += missing
            else:
                self._infer(producer)
        return self._types[value]

    def _recall(self, value: ir.Value) -> bool:
        if held := map_type(value):
            self._types[value] = held
            return True
        kind = value.type
        if kind is None and (tensor := constant_of(value)) is not None:
            kind = ir.TensorType(tensor.dtype)
        if kind is None and isinstance(dtype := self._shapes.dtype(value), int):
            kind = ir.TensorType(ir.DataType(dtype))
        if kind is not None:
            self._types[value] = anonymous_type(kind, None)
        return kind is not None

    def _infer(self, node: ir.Node) -> None:
        graph = onnx.GraphProto(node=[ir.serde.serialize_node(node)])
        for value in dict.fromkeys(operands(node)):
            graph.input.add(name=value.name, type=self._types[value])
        model = onnx.ModelProto(ir_version=self._model.ir_version, graph=graph)
        model.opset_import.extend(
            onnx.helper.make_opsetid(*each) for each in self._model.opset_imports.items()
        )
        if node.op_identifier() in self._model.functions:
            model.functions.extend(map(ir.serde.serialize_function, self._model.functions.values()))
        inferred = {
            info.name: info.type for info in onnx.shape_inference.infer_shapes(model).graph.value_info
        }
        for value in node.outputs:
            if not self._recall(value):
                found = inferred.get(value.name or "", onnx.TypeProto())
                self._types[value] = (
                    found
                    if holds_map(found)
                    else anonymous_type(ir.serde.deserialize_type_proto_for_type(found), None)
                )
