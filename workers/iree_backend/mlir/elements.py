"""The types of elements, and how MLIR spells them and their constants."""

from collections.abc import Sequence
from functools import cache
from typing import Final, Literal

import numpy as np
from onnx_ir import DataType

BOOL, UINT8, INT32, INT64 = DataType.BOOL, DataType.UINT8, DataType.INT32, DataType.INT64
FLOAT, DOUBLE = DataType.FLOAT, DataType.DOUBLE
INDEX: Final = "index"
ADDRESS: Final = "!llvm.ptr"

Element = DataType | Literal["index", "!llvm.ptr"]
"""ONNX's types, which know their sign, and two that only machines have."""

FLOATS = {DataType.BFLOAT16: "bf16", DataType.FLOAT16: "f16", FLOAT: "f32", DOUBLE: "f64"}


def as_number(element: Element) -> DataType:
    return INT64 if isinstance(element, str) else element


def bytes_of(element: Element) -> int:
    return as_number(element).bitwidth // 8


def stored(dtype: DataType) -> DataType:
    """A condition is one bit in a register, and one byte in memory."""
    return UINT8 if dtype == BOOL else dtype


@cache
def type_of(element: Element, lanes: int = 0) -> str:
    """MLIR's integers have no sign: each operation says how it reads them."""
    if lanes:
        return f"vector<{lanes}x{type_of(element)}>"
    if isinstance(element, str):
        return element
    return FLOATS.get(element) or ("i1" if element == BOOL else f"i{element.bitwidth}")


def tensor_type(dims: Sequence[int | None], dtype: DataType) -> str:
    return f"tensor<{''.join('?x' if dim is None else f'{dim}x' for dim in dims)}{type_of(dtype)}>"


def literal(number: float, element: Element) -> str:
    """Floats are written as their bits, which spells infinities and NaN too. Integers wrap."""
    dtype = as_number(element)
    if dtype == BOOL:
        return "1" if number else "0"
    if dtype in FLOATS:
        return hex(int(np.array(number, dtype.numpy()).view(f"u{bytes_of(dtype)}")))
    half = 1 << dtype.bitwidth - 1
    return str((int(number) + half) % (2 * half) - half)
