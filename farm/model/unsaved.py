"""Models that are not yet an ONNX file: objects in memory, and the `.pt2` files of `torch.export`."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from farm.model.access import EVERYONE, Readers
from farm_runtime.bundle.nodes import tensors_of
from farm_runtime.errors import UsageError

MODEL_FILE, DATA_FILE = FILE_NAMES = ("model.onnx", "model.onnx.data")

_LONGEST_PROTO = 2**31 - 1
_EXPORTERS = ("torch", "onnxscript")
_HARMLESS_IN_PT2 = re.compile(
    r"serialized_\w+\.(json|pt)|version|extra_files/.*|[^/]+/(archive_format|archive_version|byteorder|version"
    r"|\.data/\w+|extra/.*|models/model\.json|data/(weights|constants|sample_inputs)/"
    r"((weight|tensor)_\d+|model\.pt|model_\w+_config\.json))"
)
"""The entries that torch reads as data, or through `torch.load`. It would run others, or unpickle them freely."""
_ADVICE = {
    "torch.export.exported_program.ExportedProgram": "give `torch.onnx.export(program)`",
    "torch.nn.modules.module.Module": "give `torch.onnx.export(module.eval(), example_inputs, dynamo=True)`",
    "builtins.bytes": "give `onnx.load_from_string(data)`, or a path as a string",
    "onnx.onnx_ml_pb2.GraphProto": "give `onnx.helper.make_model(graph)`",
    "onnx_ir.Graph": "give `onnx_ir.Model(graph, ir_version=10)`",
    "onnxscript": "give `function.to_model_proto()`",
    "onnxruntime": "give the path of the model that the session was made from",
    "sklearn": "convert it with `skl2onnx.to_onnx`",
    "keras": 'save it with `model.export(path, format="onnx")`',
    "tensorflow": "convert it with tf2onnx",
}
"""By the full name of a class, or else by its package."""


@dataclass(frozen=True)
class Unsaved:
    name: str
    """For messages and the report."""
    save: Callable[[Path], None]
    """Writes this file, and perhaps `DATA_FILE` beside it."""
    digest: Callable[[], str | None] = lambda: None
    """Of what it will write, if that is known without writing it."""
    readers: Readers = EVERYONE
    holds: object = None
    """Keeps a temporary file that `save` reads."""


def in_memory(model: object) -> Unsaved:
    """Its kind is told without importing anything: a class whose module is not loaded has no objects."""
    name = f"<{type(model).__name__}>"
    for module, kind, save in (
        ("onnx", "ModelProto", _save_proto),
        ("onnx_ir", "Model", _save_ir),
        ("torch.onnx", "ONNXProgram", lambda program, path: _save_ir(program.model, path)),
    ):
        if isinstance(model, getattr(sys.modules.get(module), kind, ())):
            return Unsaved(name, partial(_saving, name, partial(save, model)))
    kinds = [f"{kind.__module__}.{kind.__qualname__}" for kind in type(model).__mro__]
    known = (key for key in (*kinds, *(kind.partition(".")[0] for kind in kinds)) if key in _ADVICE)
    advice = _ADVICE.get(next(known, ""), "export it to ONNX first, as with `torch.onnx.export`")
    raise UsageError(
        f"a model is a path, an onnx.ModelProto, an onnx_ir.Model or a torch.onnx.ONNXProgram, and this is"
        f" of type {type(model).__name__}; {advice}"
    )


def exported_program(name: str, path: Path) -> Unsaved:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.namelist() if not entry.endswith("/")]
    except zipfile.BadZipFile as error:
        raise UsageError(f"{name}: it is a damaged .pt2 file ({error}); copy or save it again") from None
    if strange := [entry for entry in entries if not _HARMLESS_IN_PT2.fullmatch(entry)]:
        raise UsageError(
            f'{name}: it holds "{strange[0]}", which is neither a graph nor tensors, and could run code;'
            " load it yourself, and give `torch.onnx.export(it)`"
        )
    try:
        releases = [importlib.metadata.version(package) for package in _EXPORTERS]
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError(
            f"{name}: a .pt2 file is converted by PyTorch's exporter, and {error.name} is not installed;"
            " install compile-farm with its extra `export`, or give the result of `torch.onnx.export`"
        ) from None
    digest = partial(digest_of, [path], " ".join(releases))
    return Unsaved(name, partial(_export, name, path), digest, Readers.of(path))


def digest_of(files: Iterable[Path], salt: str = "") -> str:
    whole = hashlib.sha256(salt.encode())
    for path in files:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]


def _saving(name: str, save: Callable[[Path], None], path: Path) -> None:
    try:
        save(path)
    except Exception as error:  # A lazy tensor runs its owner's code.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            raise cause from None
        raise UsageError(f"{name}: it cannot be saved as ONNX: {cause}") from error


def _save_proto(model: Any, path: Path) -> None:
    """Byte for byte where one file can hold it."""
    import onnx_ir as ir
    from google.protobuf.message import EncodeError
    from onnx.external_data_helper import uses_external_data

    if outside := next(filter(uses_external_data, tensors_of(model)), None):
        raise ValueError(
            f'the data of "{outside.name}" is in a file; give the model\'s path, or load its data too'
        )
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError):
        content = None
    if content is not None and len(content) <= _LONGEST_PROTO:
        path.write_bytes(content)
    else:
        del content
        _save_ir(ir.serde.deserialize_model(model), path)


def _save_ir(model: Any, path: Path) -> None:
    import onnx_ir as ir

    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if value.const_value is None:
                raise ValueError(f'its initializer "{name}" has no value')
    ir.save(model, path, external_data=DATA_FILE, convert_attributes=True)


def _export(name: str, program: Path, path: Path) -> None:
    """In a process of its own, so that the driver never holds torch."""
    ended = subprocess.run(
        [
            sys.executable,
            "-P",
            Path(__file__).with_name("pt2_export.py"),
            os.fspath(program),
            os.fspath(path),
        ],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if ended.returncode:
        last = ended.stderr.strip().rpartition("\n")[2] if ended.returncode == 1 else ""
        cause = last or f"its process ended with status {ended.returncode}"
        raise UsageError(f"{name}: PyTorch cannot convert it to ONNX: {cause}")
