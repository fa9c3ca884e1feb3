"""Reads ONNX's 4-bit constants as the bytes that hold them, since compiled code takes nothing narrower.

A product with such weights becomes onnxruntime's MatMulNBits, whose weights stay packed. All that is added reads
only constants, so it runs once, when the module loads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.edges import constant_of
from passes.ops.record.op import MICROSOFT

_NIBBLES = (ir.DataType.INT4, ir.DataType.UINT4)
_BLOCKS = (16, 32, 64, 128, 256)

AsBytes = Callable[[ir.TensorProtocol], ir.TensorProtocol]
"""Gives the same memory as a vector of uint8."""


def open_nibbles(model: ir.Model, as_bytes: AsBytes) -> None:
    readers = [
        node
        for node in model.graph.all_nodes()
        if (node.domain, node.op_type) in (("", "DequantizeLinear"), (MICROSOFT, "GatherBlockQuantized"))
        and (data := _tensor(node, 0)) is not None
        and data.dtype in _NIBBLES
        and data.size
        and all(
            _tensor(node, at) is not None
            for at, value in enumerate(node.inputs)
            if value and at > bool(node.domain)
        )
    ]
    if not readers:
        return
    editor = Editor(model)
    for node in readers:
        opening = _Opening(node, editor, as_bytes)
        if node.domain:
            opening.gather()
        elif product := _sole_product(node):
            model.opset_imports.setdefault(MICROSOFT, 1)
            opening.multiply(product)
        else:
            opening.dequantise()


def _tensor(node: ir.Node, place: int) -> ir.TensorProtocol | None:
    value = node.inputs[place] if place < len(node.inputs) else None
    return None if value is None else constant_of(value)


def _sole_product(node: ir.Node) -> ir.Node | None:
    """The MatMul that takes the result as its weights, if the blocks lie along its sums."""
    data, scales, number = _tensor(node, 0), _tensor(node, 1), node.attributes.get_int
    assert data is not None and scales is not None
    fits = len(data.shape) == 2 and number("axis", 1) % 2 == 0 and number("block_size", 0) in _BLOCKS
    if not fits or scales.dtype != ir.DataType.FLOAT or number("output_dtype", 0) not in (0, scales.dtype):
        return None
    uses = list(node.outputs[0].uses())
    if len(uses) != 1 or node.outputs[0].is_graph_output() or uses[0].idx != 1:
        return None
    return uses[0].node if uses[0].node.op_identifier()[:2] == ("", "MatMul") else None


class _Opening:
    def __init__(self, node: ir.Node, editor: Editor, as_bytes: AsBytes) -> None:
        data = _tensor(node, 0)
        assert data is not None
        self._node, self._editor, self._as_bytes = node, editor, as_bytes
        self._shape, self._is_signed = data.shape.numpy(), data.dtype.is_signed()

    def dequantise(self) -> None:
        """Signed codes and their zero points are both 8 too high."""
        zeros = self._zero_points(2, 1)
        self._node.replace_input_with(0, self._codes(0))
        self._node.resize_inputs(3)
        self._node.replace_input_with(2, zeros)

    def multiply(self, product: ir.Node) -> None:
        (depth, columns), block = self._shape, self._node.attributes.get_int("block_size", 0)
        blocks = -(-depth // block)
        codes = self._packed(self._op("Transpose", self._codes(0)), [columns, depth], blocks * block)
        operands = [
            self._op("Reshape", codes, [columns, blocks, block // 2]),
            self._op("Transpose", self._node.inputs[1]),
        ]
        if not self._has_middle_zero(2):
            operands.append(self._packed(self._op("Transpose", self._zero_points(2, 1)), [columns, blocks]))
        product.domain, product.op_type = MICROSOFT, "MatMulNBits"
        product.resize_inputs(1 + len(operands))
        for place, operand in enumerate(operands, 1):
            product.replace_input_with(place, operand)
        for name, size in {"K": depth, "N": columns, "bits": 4, "block_size": block}.items():
            product.attributes.add(ir.AttrInt64(name, size))

    def gather(self) -> None:
        """The op also takes bytes, if it picks rows whose blocks lie along their last dim."""
        node, number = self._node, self._node.attributes.get_int
        rank, scales = len(self._shape), _tensor(node, 2)
        assert scales is not None
        has_even_rows = rank > 1 and not self._shape[-1] % 2
        if not has_even_rows or number("gather_axis", 0) % rank or (number("quantize_axis", 1) + 1) % rank:
            return
        zeros = (
            None if self._has_middle_zero(3) else self._packed(self._zero_points(3, 2), scales.shape.numpy())
        )
        node.replace_input_with(0, self._packed(self._codes(0), self._shape))
        node.resize_inputs(4)
        node.replace_input_with(3, zeros)

    def _has_middle_zero(self, place: int) -> bool:
        return self._is_signed and _tensor(self._node, place) is None

    def _zero_points(self, place: int, scales: int) -> ir.Value:
        if _tensor(self._node, place) is not None:
            return self._codes(place)
        return self._op("Expand", 8 * self._is_signed, self._op("Shape", self._node.inputs[scales]))

    def _codes(self, place: int) -> ir.Value:
        """One in each byte, from 0 to 15."""
        op, tensor = self._op, _tensor(self._node, place)
        assert tensor is not None
        held = self._editor.initializer(
            self._editor.names.take(f"{tensor.name}.bytes"), self._as_bytes(tensor)
        )
        halves = op("BitShift", op("Unsqueeze", held, [1]), np.array([0, 4], np.uint8), direction="RIGHT")
        codes = op("BitwiseAnd", op("BitwiseXor", halves, 8) if self._is_signed else halves, 15)
        flat = op("Slice", op("Reshape", codes, [-1]), [0], [math.prod(tensor.shape.numpy())])
        return op("Reshape", flat, list(tensor.shape.numpy()))

    def _packed(self, codes: ir.Value, shape: Sequence[int], length: int = 0) -> ir.Value:
        """Two in each byte along the last dim, which is first filled up to `length`, or to an even one."""
        op, length = self._op, length or shape[-1] + shape[-1] % 2
        if length > shape[-1]:
            codes = op("Pad", codes, [*[0] * (2 * len(shape) - 1), length - shape[-1]])
        low, high = (op("Slice", codes, [first], [length], [-1], [2]) for first in (0, 1))
        return op("BitwiseOr", low, op("BitShift", high, 4, direction="LEFT"))

    def _op(self, op: str, *operands: Any, **attributes: Any) -> ir.Value:
        """A number is a uint8, and a list is of int64."""
        typed = [np.uint8(each) if isinstance(each, int) else each for each in operands]
        return self._editor.add(self._node, op, typed, **attributes)
