"""Named arrays in `.npz` files."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm_runtime.bundle.program import Program
from farm_runtime.errors import UsageError
from farm_runtime.serving.feeds import typed_feeds

Sample = str | os.PathLike[str] | Mapping[str, Any]
"""An `.npz` file, or arrays by input name."""


def read_samples(program: Program, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    return [typed_feeds(program, s if isinstance(s, Mapping) else read_arrays(Path(s))) for s in samples]


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
            return dict(archive)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is not an .npz file of plain arrays, as numpy.savez writes: {error}"
        ) from None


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
