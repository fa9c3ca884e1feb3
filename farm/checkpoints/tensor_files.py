"""Finds the tensors in a safetensors file, without reading them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from farm.model.storage import Extent, require_no_lfs_pointer
from farm_runtime.errors import UsageError

FLOATS = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}
"""With the type in which NumPy reads each. A model gets them all as float32."""
NUMPY_TYPES = FLOATS | {"BOOL": "|b1", "U8": "|u1", "I8": "|i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_LONGEST_HEADER = 100_000_000
"""The format's own limit."""


@dataclass(frozen=True)
class SavedTensor:
    dtype: str
    shape: tuple[int, ...]
    extent: Extent

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """Its type in a model."""
        return "F32" if self.dtype in FLOATS else self.dtype

    def part(self, start: int, count: int) -> Extent:
        width = self.extent.length // self.size
        return Extent(self.extent.path, self.extent.offset + start * width, count * width)


def tensors_in(path: Path) -> dict[str, SavedTensor]:
    require_no_lfs_pointer(path)
    file = Extent(path, 0, path.stat().st_size)
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    try:
        if start > min(file.length, _LONGEST_HEADER):
            raise ValueError("its header is too long")
        header = json.loads(file.read(8, start - 8))
        data = Extent(path, start, file.length - start)
        return {name: _tensor(data, **each) for name, each in header.items() if name != "__metadata__"}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{path}: this safetensors file is damaged or cut short; get it again") from None


def _tensor(data: Extent, dtype: str, shape: list[int], data_offsets: list[int]) -> SavedTensor:
    start, end = data_offsets
    if not all(type(each) is int and each >= 0 for each in (*shape, start, end)) or end > data.length:
        raise ValueError("it is not within the file")
    if dtype in NUMPY_TYPES and end - start != math.prod(shape) * int(NUMPY_TYPES[dtype][2:]):
        raise ValueError("its length is not its shape's")
    return SavedTensor(dtype, tuple(shape), Extent(data.path, data.offset + start, end - start))
