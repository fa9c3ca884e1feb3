"""The one view of a node. Each stage extends it with its means of making what replaces the node."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from passes.graph.edges import constant_of
from passes.shapes import Expr, ShapeAnalysis, Unknown


class Site:
    """`site[0]` is the node's first operand. The types and ranks of its operands and results must be known."""

    def __init__(
        self, node: ir.Node, shapes: ShapeAnalysis, opset: int, *, has_doubles: bool = False
    ) -> None:
        """`has_doubles` says whether the target has float64, at a speed that long sums can afford."""
        self.node, self.shapes, self.opset, self.has_doubles = node, shapes, opset, has_doubles

    @property
    def result(self) -> ir.Value:
        """The first."""
        return self.node.outputs[0]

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

    def has(self, *positions: int) -> bool:
        """Whether any of these operands is given."""
        return any(self.optional(position) is not None for position in positions)

    def wants(self, *positions: int) -> bool:
        """Whether anything reads any of these results."""
        outputs = (self.node.outputs[at] for at in positions if at < len(self.node.outputs))
        return any(output.uses() or output.is_graph_output() for output in outputs)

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

    def dims_at(self, position: int) -> list[int | None]:
        """Of an operand. Empty if it is left out."""
        return self.dims(self[position]) if self.has(position) else []

    def is_dynamic(self, *positions: int, dims: slice = slice(-1, None)) -> bool:
        """Whether any of these operands has a dim among `dims` that is not static."""
        return any(None in self.dims_at(position)[dims] for position in positions)

    def known(self, value: ir.Value) -> NDArray[Any] | None:
        tensor = constant_of(value)
        return self.shapes.info(value).array() if tensor is None else tensor.numpy()

    def comes_from_data(self, position: int) -> bool:
        """Whether the node has this operand, and constants and sizes do not give its elements."""
        if (value := self.optional(position)) is None or constant_of(value) is not None:
            return False
        elements = self.shapes.info(value).elements
        return self.dims(value) != [0] and (elements is None or None in elements)
