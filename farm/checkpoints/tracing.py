"""Finds out which of a checkpoint's tensors make each weight of an exported graph.

Loaders and exporters rename, split, join and transpose tensors, and real ones are often equal. So they are given a
**decoy**: a checkpoint with the same names and shapes, random contents, and a mark that occurs nowhere else at the
start of each row. A weight's marks then name its origin, and no real value decides anything.
"""

import json
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.graph import Trace
from farm.checkpoints.tensor_files import NUMPY_TYPES, SavedTensor
from farm.model.source import Source
from farm.model.unsaved import DATA_FILE

_FIRST_MARK = 3_141_592
"""No model's constant is likely to be a mark. Marks are even, so that one which had 1 added is still known."""
_ADDENDS = (0, 1)
"""Some norms store their gains less 1."""
_MOST_RUNS = 1024
_ALIGNMENT = 64


def write_decoy(real: Checkpoint, folder: Path) -> Checkpoint:
    real.lay_out(folder, with_tensors=False)
    random, mark = np.random.default_rng(0), _FIRST_MARK
    for file in real.tensor_files:
        path = real.source.data_file(file)
        tensors = {name: each for name, each in real.tensors.items() if each.extent.path == path}
        with (folder / file).open("wb") as decoy:
            decoy.write(_header(tensors))
            for tensor in (each for each in tensors.values() if each.size):
                rows = random.random(tensor.size, np.float32).reshape(_rows(tensor), -1) - 0.5
                rows[:, 0] = mark + 2 * np.arange(len(rows))
                mark += 2 * len(rows)
                decoy.write(rows.astype(NUMPY_TYPES[tensor.kind], copy=False).data)
    return Checkpoint(Source.find(str(folder)))


def _header(tensors: dict[str, SavedTensor]) -> bytes:
    entries, end = dict[str, Any](__metadata__={"format": "pt"}), 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.size * np.dtype(NUMPY_TYPES[tensor.kind]).itemsize
        place = {"dtype": tensor.kind, "shape": tensor.shape, "data_offsets": (start, end)}
        entries[posixpath.basename(name)] = place
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _rows(tensor: SavedTensor) -> int:
    return tensor.shape[0] if tensor.shape else 1


class UntracedError(Exception):
    """Some weight is computed from the checkpoint's tensors."""


class BareModel:
    """A decoy's export, with its weights taken out. What is left came from the config alone."""

    def __init__(self, model: ir.Model, decoy: Checkpoint, needed: Mapping[str, NDArray[Any]]) -> None:
        """`needed` is what PyTorch has made of the decoy. Each tensor behind that must be in some weight."""
        values = model.graph.initializers
        self._tensors = {
            name: value.const_value.numpy() for name, value in values.items() if value.const_value
        }
        self._needed, self._offsets, end = needed, dict[str, int](), 0
        traces = self._by_name(decoy)
        for name, tensor in self._tensors.items():
            dtype = ir.DataType.from_numpy(tensor.dtype)
            if name in traces:
                self._offsets[name], end = end, end + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
                place, shape = (DATA_FILE, self._offsets[name], tensor.nbytes), ir.Shape(tensor.shape)
                values[name].const_value = ir.ExternalTensor(*place, dtype, shape=shape, name=name)
            else:
                values[name].const_value = ir.Tensor(tensor, dtype, name=name)
        self.onnx: bytes = ir.to_proto(model).SerializeToString()
        self.traces = {offset: traces[name] for name, offset in self._offsets.items()}

    def traces_in(self, other: Checkpoint) -> dict[int, Trace]:
        """For the same decoy, saved with other names."""
        if (traces := self._by_name(other)).keys() != self._offsets.keys():
            raise UntracedError
        return {offset: traces[name] for name, offset in self._offsets.items()}

    def _by_name(self, decoy: Checkpoint) -> dict[str, Trace]:
        tracer = Tracer(decoy)
        traces = {name: trace for name, each in self._tensors.items() if (trace := tracer.trace(each))}
        used = {origin for trace in traces.values() for origin, _, _ in trace.runs}
        for trace in (tracer.trace(each) for each in self._needed.values() if each.size):
            if trace is None or not used.issuperset(origin for origin, _, _ in trace.runs):
                raise UntracedError
        return traces


class Tracer:
    def __init__(self, decoy: Checkpoint) -> None:
        self._rows: dict[str, NDArray[Any]] = {}
        self._places: dict[float, tuple[str, int]] = {}
        for name, tensor in decoy.tensors.items():
            if tensor.size:
                path, offset = tensor.extent.path, tensor.extent.offset
                flat = np.memmap(path, NUMPY_TYPES[tensor.dtype], "r", offset, tensor.size)
                self._rows[name] = rows = flat.reshape(_rows(tensor), -1)
                marks = enumerate(rows[:, 0].tolist())
                self._places |= {mark: (name, row) for row, mark in marks if mark >= _FIRST_MARK}

    def trace(self, weight: NDArray[Any]) -> Trace | None:
        """None if it is not made of the decoy's rows."""
        for added in _ADDENDS if weight.dtype == np.float32 else (0,):
            if runs := self._runs(weight.ravel(), added):
                return Trace(runs=runs, added=added)
            if weight.ndim == 2 and (runs := self._runs(weight.T.ravel(), added)):
                is_in_rows = all(count % len(weight) == 0 for _, _, count in runs)
                return Trace(runs=runs, transposed_width=len(weight), added=added) if is_in_rows else None
        return None

    def _runs(self, rest: NDArray[Any], added: int) -> tuple[tuple[str, int, int], ...]:
        runs: list[tuple[str, int, int]] = []
        while len(rest):
            name, row = self._places.get(rest[0].item() - added, ("", 0))
            count = _in_common(self._rows[name][row:], rest, added) if name else 0
            if not count or len(runs) == _MOST_RUNS:
                return ()
            runs.append((name, row * self._rows[name].shape[1], count))
            rest = rest[count:]
        return tuple(runs)


def _in_common(rows: NDArray[Any], weight: NDArray[Any], added: int) -> int:
    """How many of the weight's first elements are whole rows of these."""
    width = rows.shape[1]
    most = min(len(rows), len(weight) // width)
    is_marked = np.append(rows[:most, 0] + added == weight[: most * width : width], False)
    count = int(is_marked.argmin()) * width
    is_same = rows.dtype == weight.dtype and np.array_equal(rows.ravel()[:count] + added, weight[:count])
    return count if is_same else 0
