"""The files of a bundle, and its index, `bundle.json`."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    StringConstraints,
    ValidationError,
    model_serializer,
    model_validator,
)

from farm_runtime.bundle.folder import INDEX as INDEX
from farm_runtime.bundle.folder import Folder, read_whole
from farm_runtime.bundle.model_facts import ModelFacts
from farm_runtime.bundle.program import Program
from farm_runtime.bundle.target import Target
from farm_runtime.errors import UsageError
from farm_runtime.records import Record

FORMAT: Literal[3] = 3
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
    narrowed_axis: Literal[-2, -1] | None = None
    """If it is stored in 8 bits, as narrowing.py says: the axis of its depth. The type is still the model's."""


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
        return describe_variant(self.target.name, self.dims, self.program.pins())


class Index(Record):
    format: Literal[1, 2, 3] = FORMAT
    name: str
    source: str
    """The model that it was built from, for `farm verify`. Nothing else needs it."""
    variants: tuple[Variant, ...] = Field(min_length=1)
    parameters: tuple[Parameter, ...]
    weights_length: int
    weights_checksum: str | None = None
    """See checksum.py. None before format 3."""
    shards: Digest
    model: ModelFacts | None = None
    """None in format 1."""
    graph: Digest | None = None
    """If the source is a checkpoint: of the file with its exported graph, for `farm verify`."""

    @model_serializer(mode="wrap", when_used="json")
    def _sealed(self, serialise: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return sealed(serialise(self))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for variant in self.variants:
            if flaw := variant.program.flaw(len(self.parameters)):
                raise ValueError(f"in variant {variant}, {flaw}")
            if variant.module is None and any(step.piece is not None for step in variant.program.steps):
                raise ValueError(f"variant {variant} has compiled steps but no module")
            if _ends(variant.program) != _ends(self.variants[0].program):
                raise ValueError(f"variant {variant} has other inputs or outputs than the first")
        return self


def _ends(program: Program) -> object:
    inputs = [(port.name, port.default is None, program.values[port.value].dtype) for port in program.inputs]
    return inputs, [port.name for port in program.outputs]


def module_file(digest: str) -> str:
    return f"{digest[:16]}.vmfb"


def graph_file(digest: str) -> str:
    return f"{digest[:16]}.graph"


def describe_variant(target: str, dims: Mapping[str, object], pins: Mapping[str, float] = {}) -> str:
    settings = (*dims.items(), *pins.items())
    return " ".join([target, *(f"{name}={str(value).lower()}" for name, value in settings)])


def sealed(stored: dict[str, Any]) -> dict[str, Any]:
    """The index's JSON with its checksum, which is blind to white space and to the order of keys."""
    content = {key: value for key, value in stored.items() if key != "checksum"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return content | {"checksum": hashlib.sha256(canonical.encode()).hexdigest()}


def file_in(bundle: Path, name: str) -> Path:
    """The path of a file that is known to be there."""

    def find(folder: Folder) -> Path:
        folder.open(name).close()
        return folder.path / name

    return read_whole(bundle, find)


def read_index(bundle: Path) -> Index:
    return read_whole(bundle, index_in)


def index_in(folder: Folder) -> Index:
    bundle = folder.path
    if not (folder.gains(INDEX) if folder.holds(CLUSTERS) else folder.holds(INDEX)):
        inside = sorted(str(path.parent) for path in bundle.glob(f"*/{INDEX}"))
        hint = f"; did you mean {' or '.join(inside[:5])}?" if inside else ""
        raise UsageError(f"{bundle} is not a bundle: it has no {INDEX}{hint}")
    try:
        stored = json.loads(folder.read(INDEX))
        if not isinstance(stored, dict):
            raise ValueError("it is not a JSON object")
        if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise UsageError(f"{bundle} has format {stored['format']}; upgrade compile-farm to open it")
        is_unsealed = stored.get("format") == 1 and "checksum" not in stored
        if not is_unsealed and stored.get("checksum") != sealed(stored)["checksum"]:
            raise ValueError("its checksum does not match")
        return Index.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise _damaged(
            bundle, f"{place}{place and ': '}{first['msg'].removeprefix('Value error, ')}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise _damaged(bundle, str(error)) from None


def _damaged(bundle: Path, cause: str) -> UsageError:
    return UsageError(f"{bundle / INDEX} is damaged ({cause}); copy or build the bundle again")
