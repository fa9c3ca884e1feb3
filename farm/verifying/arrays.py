"""Named arrays in `.npz` files."""

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from farm.stores.address import place_of
from farm_runtime.bundle.program import Program
from farm_runtime.errors import InputError, UsageError
from farm_runtime.serving.feeds import typed_feeds

Sample = str | os.PathLike[str] | Mapping[str, Any]
"""An `.npz` file or its URL, or arrays by input name."""


def read_samples(program: Program, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    found = []
    for number, sample in enumerate(samples):
        with naming(samples, number):
            found.append(typed_feeds(program, sample if isinstance(sample, Mapping) else read_arrays(sample)))
    return found


@contextlib.contextmanager
def naming(samples: Sequence[Sample], number: int) -> Iterator[None]:
    """Says which sample an `InputError` is about."""
    try:
        yield
    except InputError as error:
        name = f"sample {number + 1}" if isinstance(samples[number], Mapping) else samples[number]
        raise InputError(f"{name}: {error}") from None


def read_arrays(name: str | os.PathLike[str]) -> dict[str, Any]:
    path = place_of(name)
    try:
        with path.open("rb") as file:
            if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                raise UsageError(
                    f"{path} is an .npy file, whose one array has no name; save each array under its input's name,"
                    f' as with numpy.savez("in.npz", NAME=numpy.load("{path}"))'
                )
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is not an .npz file of plain arrays, as numpy.savez writes: {error}"
        ) from None


def packed_arrays(arrays: Mapping[str, Any]) -> bytes:
    """Raises TypeError unless all are arrays of numpy's own numbers or text."""
    if not all(isinstance(each, np.ndarray) and each.dtype.kind in "biufcSU" for each in arrays.values()):
        raise TypeError("not plain arrays")
    packed: bytes = msgpack.packb({name: (a.shape, a.dtype.str, a.tobytes()) for name, a in arrays.items()})
    return packed


def unpacked_arrays(packed: bytes) -> dict[str, Any]:
    arrays = msgpack.unpackb(packed).items()
    return {name: np.ndarray(shape, dtype, bytearray(data)) for name, (shape, dtype, data) in arrays}


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Not `numpy.savez`, which takes names as keywords and so cannot save an output called "file"."""
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise UsageError(
                f'output "{name}" is not a tensor, so an .npz file cannot hold it; use farm.load'
            )
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    plain = array.astype(str) if array.dtype == object else array
                    np.lib.format.write_array(member, plain, allow_pickle=False)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
