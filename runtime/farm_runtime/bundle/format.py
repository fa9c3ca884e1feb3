"""The files of a bundle, and its index, `bundle.json`."""

import json
import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, StringConstraints, ValidationError, model_validator

from farm_runtime.bundle.program import Program
from farm_runtime.bundle.target import Target
from farm_runtime.errors import UsageError
from farm_runtime.records import Record

FORMAT = 1
INDEX = "bundle.json"
WEIGHTS = "weights.irpa"
SHARDS = "shards.msgpack"
"""Each shard's ONNX graph, by digest: what onnxruntime runs."""
CLUSTERS = "clusters.json"
"""Where each node went, and why."""

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Parameter(Record):
    offset: NonNegativeInt
    length: NonNegativeInt
    dtype: int
    """ONNX's number for the element type. A tensor of strings is stored as its TensorProto."""
    shape: tuple[int, ...]


class Variant(Record):
    target: Target
    dims: dict[str, int]
    runtime: str
    """The oldest version of IREE's runtime that can load the module."""
    module: Digest | None
    """None if nothing in it is compiled."""
    program: Program

    @property
    def module_file(self) -> str:
        return module_file(self.module or "")

    def __str__(self) -> str:
        return describe_variant(self.target.name, self.dims)


class Index(Record):
    format: int = FORMAT
    name: str
    source: str
    """The model that it was built from, for `farm verify`. Nothing else needs it."""
    variants: tuple[Variant, ...] = Field(min_length=1)
    parameters: tuple[Parameter, ...]
    weights_length: int
    shards: Digest

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for variant in self.variants:
            if flaw := variant.program.flaw(len(self.parameters)):
                raise ValueError(f"in variant {variant}, {flaw}")
        return self


def module_file(digest: str) -> str:
    return f"{digest[:16]}.vmfb"


def describe_variant(target: str, dims: dict[str, int]) -> str:
    return " ".join([target, *(f"{name}={size}" for name, size in dims.items())])


def file_in(bundle: Path, name: str) -> Path:
    path = bundle / name
    if not path.is_file():
        raise UsageError(f"{bundle} is not a whole bundle: it has no {name}")
    if Path(os.path.realpath(path)).parent != bundle.resolve():
        raise UsageError(f"{path} is a link to a file outside the bundle; copy the file itself")
    return path


def read_index(bundle: Path) -> Index:
    if not (bundle / INDEX).exists():
        inside = sorted(str(path.parent) for path in bundle.glob(f"*/{INDEX}"))
        hint = f"; did you mean {' or '.join(inside[:5])}?" if inside else ""
        raise UsageError(f"{bundle} is not a bundle: it has no {INDEX}{hint}")
    try:
        stored = json.loads(file_in(bundle, INDEX).read_bytes())
        if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise UsageError(f"{bundle} has format {stored['format']}; upgrade compile-farm to open it")
        return Index.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise _damaged(
            bundle, f"{place}{place and ': '}{first['msg'].removeprefix('Value error, ')}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise _damaged(bundle, str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot read {bundle / INDEX}: {error.strerror}") from None


def _damaged(bundle: Path, cause: str) -> UsageError:
    return UsageError(f"{bundle / INDEX} is damaged ({cause}); copy or build the bundle again")
