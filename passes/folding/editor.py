"""Adding nodes and constants to a model, under names that nothing else has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.graph.names import NamePool


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.main = model.graph
        self.opset = model.opset_imports.get("", 1)
        self.names, self.node_names = NamePool.of_values(model.graph), NamePool.of_nodes(model.graph)
        self._integers: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def add(self, before: ir.Node, op: str, operands: Sequence[Any], **attributes: Any) -> ir.Value:
        """Puts a new node just ahead of `before`. An operand may be NumPy's, or Python's integers, as int64."""
        inputs = [
            each if each is None or isinstance(each, ir.Value) else self.constant(before, each)
            for each in operands
        ]
        output = ir.Value(name=self.names.take(f"folded_{op}"))
        settings = ir.convenience.convert_attributes(attributes) if attributes else ()
        name = self.node_names.take(f"folded_{op}")
        before.prepend(ir.Node("", op, inputs, settings, outputs=[output], name=name))
        return output

    def copy(self, before: ir.Node, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        """Puts a twin of `node`, with other operands and new names, just ahead of `before`."""
        twin = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            node.attributes.values(),
            outputs=[ir.Value(name=value.name and self.names.take(value.name)) for value in node.outputs],
            name=self.node_names.take(node.name or node.op_type),
            metadata_props=dict(node.metadata_props),
        )
        before.prepend(twin)
        return twin

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(
            name=name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self.main.initializers[name] = value
        return value

    def constant(self, before: ir.Node, numbers: Any) -> ir.Value:
        """An initializer, or within a body a Constant node, so that the body captures nothing new."""
        array = np.asarray(numbers, getattr(numbers, "dtype", np.int64))
        if before.graph is not self.main:
            return self.add(before, "Constant", [], value=ir.Tensor(array))
        key = (array.dtype.char, array.shape, array.tobytes())
        if (value := self._integers.get(key)) is None:
            name = self.names.take("folded_constant")
            value = self.initializer(name, ir.Tensor(array, name=name))
            # Floats are not shared: two that happen to be equal in one layer would set it apart.
            if array.dtype.kind != "f":
                self._integers[key] = value
        return value


def detach(node: ir.Node) -> None:
    """Makes a node that is about to be removed no longer a user of anything."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def discard(node: ir.Node) -> None:
    assert node.graph is not None
    detach(node)
    node.graph.remove(node)
