"""The ways that replace a node with other ONNX nodes, which compute exactly the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from passes.folding.editor import Editor, discard
from passes.folding.operands import rebuild_operands
from passes.opsets.expansion import has_function_body
from passes.shapes import ShapeAnalysis
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.elements import FLOAT, INT64
from workers.iree_backend.ways.entry import Way
from workers.iree_backend.ways.site import Site

Operand = ir.Value | float | Sequence[int] | NDArray[Any] | None
"""A number takes the type of the op's last tensor, and a list is of int64."""

Replacement = ir.Value | Sequence[ir.Value | None]
"""For the node's outputs. None stands for one that nothing reads."""


class RewriteSite(Site):
    """Makes nodes, just ahead of the one that they replace."""

    def __init__(self, node: ir.Node, shapes: ShapeAnalysis, editor: Editor, *, has_doubles: bool) -> None:
        super().__init__(node, shapes, editor.opset, has_doubles=has_doubles)
        self.made: list[ir.Node] = []
        self._editor = editor

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """One dim, as a tensor of shape [1]."""
        axis %= self.rank(value)
        size = self.dims(value)[axis]
        return self.op("Shape", value, start=axis, end=axis + 1) if size is None else self.constant([size])

    def expressed(self, number: ir.Value) -> ir.Value:
        """An integer, of shape [1]. If sizes decide it, it is read from them, and not back from the device."""
        flat = self.op("Reshape", self.cast(number, INT64), [1])
        (result,) = self.op_with_outputs(1, "Identity", flat)
        rebuild_operands(self.made[-1], self.shapes, self._editor)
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
        return self.cast(value, FLOAT) if self.dtype(value).itemsize < 4 else value

    def biased(self, value: ir.Value, position: int) -> ir.Value:
        """Plus an operand, if it is given."""
        return self.op("Add", value, self[position]) if self.has(position) else value

    def reduce(self, op: str, value: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
        if op == "ReduceSum" or self.opset >= 18:
            return self.op(op, value, list(axes), keepdims=keepdims)
        return self.op(op, value, axes=list(axes), keepdims=keepdims)

    def constant(self, numbers: object, dtype: ir.DataType = INT64) -> ir.Value:
        array = numbers if isinstance(numbers, np.ndarray) else np.array(numbers, dtype.numpy())
        return self._editor.constant(self.node, array)

    def op(self, op: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Integers that are already known come as a constant, so size arithmetic can be written in one way."""
        (result,) = self.op_with_outputs(1, op, *operands, **attributes)
        info = self.shapes.info(result)
        if info.integers() is None or (known := info.array()) is None:
            return result
        discard(self.made.pop())
        return self.constant(known)

    def op_with_outputs(
        self, count: int, op: str, *operands: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        tensors = [operand for operand in operands if isinstance(operand, ir.Value)]
        typed = [
            np.array(each, self.dtype(tensors[-1]).numpy()) if isinstance(each, int | float) else each
            for each in operands
        ]
        result = self._editor.add(self.node, op, typed, **attributes)
        producer = result.producer()
        assert producer is not None
        producer.name = self.node.name  # So that a diagnostic still points at the shard's own node.
        producer.resize_outputs(count)
        for output in producer.outputs[1:]:
            output.name = self._editor.names.take(f"folded_{op}")
        self.made.append(producer)
        return producer.outputs


@dataclass(frozen=True)
class Rewrite(Way[RewriteSite, Replacement]):
    """For a node that IREE would refuse or get wrong, and that no kernel has taken."""

    rule: Callable[[RewriteSite], Replacement]

    def apply(self, site: RewriteSite) -> Replacement:
        return self.rule(site)


class Composite(Rewrite):
    """For an op that stands for several plain ones. It comes before kernels are selected, so that those get them."""


class FunctionBody(Way[Site, ir.Node]):
    """The function that ONNX's standard defines the op by. Its result is the node, to be inlined with the others.

    It is for ops of which IREE refuses most forms. Waiting for that would cost a bisection, and the fusion with
    their neighbours.
    """

    def apply(self, site: Site) -> ir.Node:
        if not has_function_body(site.node, site.opset):
            raise UnfitError("the standard gives it no body in this opset")
        return site.node
