"""Finds out which of a checkpoint's tensors make each weight of an exported graph.

Loaders and exporters rename, split, join and transpose tensors, and real ones are often equal. So they are given a
**decoy**: a checkpoint with the same names and shapes, random contents, and a mark that occurs nowhere else at the
start of each row. A weight's marks then name its origin, and no real value decides anything.
"""

import json
import posixpath
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.checkpoints.checkpoint import Checkpoint
from farm.checkpoints.graph import Trace
from farm.checkpoints.tensor_files import NUMPY_TYPES, SavedTensor
from farm.model.source import Source

_FIRST_MARK = 3_141_592
"""No model's constant is likely to be a mark. Marks are even, so that one which had 1 added is still known."""
_ADDENDS = (0, 1)
"""Some norms store their gains less 1."""
_MOST_RUNS = 1024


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


class Tracer:
    def __init__(self, decoy: Checkpoint) -> None:
        self._tensors: dict[str, NDArray[Any]] = {}
        self._places: dict[float, tuple[str, int]] = {}
        for name, tensor in decoy.tensors.items():
            if tensor.size:
                extent, width = tensor.extent, tensor.size // _rows(tensor)
                flat = np.memmap(extent.path, NUMPY_TYPES[tensor.dtype], "r", extent.offset, tensor.size)
                marks = enumerate(flat[::width].tolist())
                self._places |= {mark: (name, row * width) for row, mark in marks if mark >= _FIRST_MARK}
                self._tensors[name] = flat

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
            name, start = self._places.get(rest[0].item() - added, ("", 0))
            if not name or len(runs) == _MOST_RUNS or self._tensors[name].dtype != rest.dtype:
                return ()
            origin = self._tensors[name][start : start + len(rest)]
            differs = origin + added != rest[: len(origin)]
            runs.append((name, start, int(differs.argmax()) or len(origin)))
            rest = rest[runs[-1][2] :]
        return tuple(runs)
