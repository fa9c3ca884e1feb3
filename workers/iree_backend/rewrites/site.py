"""A node that is being rewritten: what is known of its operands, and how to make the nodes that replace it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from passes.folding.editor import Editor, detach
from passes.folding.operands import rebuild_operands
from passes.graph.edges import constant_of
from passes.shapes import Expr, ShapeAnalysis, Unknown

Operand = ir.Value | float | Sequence[int] | NDArray[Any] | None
"""A number takes the type of the op's last tensor, and a list is of int64."""
AT_RUN_TIME = "farm.at_run_time"
"""Marks an Identity that the compiler must not see through."""


class Site:
    def __init__(self, node: ir.Node, shapes: ShapeAnalysis, editor: Editor, has_doubles: bool) -> None:
        """`has_doubles` says whether the target has float64, at a speed that long sums can afford."""
        self.node, self.shapes, self.opset, self.has_doubles = node, shapes, editor.opset, has_doubles
        self.made: list[ir.Node] = []
        self._editor = editor

    def __getitem__(self, position: int) -> ir.Value:
        value = self.node.inputs[position]
        assert value is not None
        return value

    def optional(self, position: int) -> ir.Value | None:
        return self.node.inputs[position] if position < len(self.node.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        if name in self.node.attributes:
            return self.node.attributes[name].value
        # An attribute is a float32, even beside float64 tensors.
        return float(np.float32(default)) if isinstance(default, float) else default

    def attributes(self, *leaving_out: str) -> dict[str, Any]:
        return {name: each for name, each in self.node.attributes.items() if name not in leaving_out}

    def wants(self, output: int) -> bool:
        outputs = self.node.outputs
        return output < len(outputs) and bool(outputs[output].uses() or outputs[output].is_graph_output())

    def dtype(self, value: ir.Value) -> ir.DataType:
        dtype = self.shapes.dtype(value)
        assert not isinstance(dtype, Unknown), dtype
        return dtype

    def symbolic(self, value: ir.Value) -> tuple[Expr, ...]:
        shape = self.shapes.shape(value)
        assert not isinstance(shape, Unknown), shape
        return shape

    def dims(self, value: ir.Value) -> list[int | None]:
        """None for each dim that is not static."""
        return [dim.constant for dim in self.symbolic(value)]

    def static(self, value: ir.Value) -> list[int] | None:
        dims = self.dims(value)
        return None if None in dims else [dim or 0 for dim in dims]

    def rank(self, value: ir.Value) -> int:
        return len(self.dims(value))

    def known(self, value: ir.Value) -> NDArray[Any] | None:
        tensor = constant_of(value)
        return self.shapes.info(value).array() if tensor is None else tensor.numpy()

    def comes_from_data(self, position: int) -> bool:
        """Whether the node has this operand, and constants and sizes do not give its elements."""
        if (value := self.optional(position)) is None or constant_of(value) is not None:
            return False
        elements = self.shapes.info(value).elements
        return self.dims(value) != [0] and (elements is None or None in elements)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """One dim, as a tensor of shape [1]."""
        axis %= self.rank(value)
        size = self.dims(value)[axis]
        return self.op("Shape", value, start=axis, end=axis + 1) if size is None else self.constant([size])

    def expressed(self, number: ir.Value) -> ir.Value:
        """An integer, of shape [1]. If sizes decide it, it is read from them, and not back from the device."""
        flat = self.op("Reshape", self.cast(number, ir.DataType.INT64), [1])
        (result,) = self.op_with_outputs(1, "Identity", flat)
        rebuild_operands(self.made[-1], self.shapes, self._editor)
        return result

    def at_run_time(self, weight: ir.Value) -> ir.Value:
        """What is computed from this is computed in each call, and so is not kept from the time of loading."""
        (result,) = self.op_with_outputs(1, "Identity", weight)
        self.made[-1].metadata_props[AT_RUN_TIME] = ""
        return result

    def positions(self, value: ir.Value, axis: int) -> ir.Value:
        """0, 1, ... along one dim of `value`, shaped to broadcast against it."""
        return self.along(self.counting(self.size(value, axis)), axis, self.rank(value))

    def counting(self, count: ir.Value) -> ir.Value:
        """0, 1, ... up to a count of shape [1]."""
        return self.op("Range", 0, self.op("Squeeze", count, [0]), 1)

    def along(self, line: ir.Value, axis: int, rank: int) -> ir.Value:
        """A vector, shaped to broadcast along one axis of a tensor of that rank."""
        later = range(1, rank - axis % rank)
        return self.op("Unsqueeze", line, list(later)) if later else line

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.dtype(value) == dtype else self.op("Cast", value, to=int(dtype))

    def widened(self, value: ir.Value) -> ir.Value:
        """A float of 16 bits as a float32."""
        return self.cast(value, ir.DataType.FLOAT) if self.dtype(value).itemsize < 4 else value

    def reduce(self, op: str, value: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
        if op == "ReduceSum" or self.opset >= 18:
            return self.op(op, value, list(axes), keepdims=keepdims)
        return self.op(op, value, axes=list(axes), keepdims=keepdims)

    def constant(self, numbers: object, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        array = numbers if isinstance(numbers, np.ndarray) else np.array(numbers, dtype.numpy())
        return self._editor.constant(self.node, array)

    def op(self, op: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Integers that are already known come as a constant, so size arithmetic can be written in one way."""
        (result,) = self.op_with_outputs(1, op, *operands, **attributes)
        info = self.shapes.info(result)
        if info.integers() is None or (known := info.array()) is None:
            return result
        needless = self.made.pop()
        detach(needless)
        assert needless.graph is not None
        needless.graph.remove(needless)
        return self.constant(known)

    def op_with_outputs(
        self, count: int, op: str, *operands: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        tensors = [operand for operand in operands if isinstance(operand, ir.Value)]

        def as_value(operand: Operand) -> ir.Value | None:
            if operand is None or isinstance(operand, ir.Value):
                return operand
            if isinstance(operand, int | float):
                return self.constant(operand, self.dtype(tensors[-1]))
            return self.constant(operand)

        result = self._editor.add(self.node, op, list(map(as_value, operands)), **attributes)
        producer = result.producer()
        assert producer is not None
        producer.name = self.node.name  # So that a diagnostic still points at the shard's own node.
        producer.resize_outputs(count)
        for output in producer.outputs[1:]:
            output.name = self._editor.names.take(f"folded_{op}")
        self.made.append(producer)
        return producer.outputs


Replacement = ir.Value | Sequence[ir.Value | None] | None
Rewrite = Callable[[Site], Replacement]
"""Returns what replaces the node's outputs, or None, before making any node, to leave it as it is."""
