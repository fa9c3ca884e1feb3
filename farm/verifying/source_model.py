"""A bundle's source model, in a form that onnxruntime can load."""

import hashlib
import os
from pathlib import Path

import onnx

from farm.checkpoints.finding import find_onnx
from farm.checkpoints.graph import ExportedGraph
from farm.model.source import Source
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import file_in, graph_file
from farm_runtime.bundle.nodes import tensors_of
from farm_runtime.errors import UsageError


def find_source(files: BundleFiles, moved_to: str | None) -> Source:
    graph = _exported_graph(files)
    try:
        return find_onnx(moved_to or files.index.source, graph)
    except UsageError as error:
        raise UsageError(f"{error}; say where the source model is with --model") from None


def _exported_graph(files: BundleFiles) -> ExportedGraph | None:
    if not (digest := files.index.graph):
        return None
    path = file_in(files.path, graph_file(digest))
    if hashlib.sha256(packed := path.read_bytes()).hexdigest() != digest:
        raise UsageError(f"{path} is damaged or cut short; copy or build the bundle again")
    return ExportedGraph.unpack(packed)


def read_model(source: Source) -> tuple[onnx.ModelProto, str | None]:
    """With the folder of its external data, which stays on disk.

    onnxruntime follows no link out of that folder, and in the Hub's cache every file is one.
    """
    model = onnx.load(source.path, format="protobuf", load_external_data=False)
    entries = [e for tensor in tensors_of(model) for e in tensor.external_data if e.key == "location"]
    files = {place: source.data_file(place).resolve() for place in {e.value for e in entries}}
    folder = os.path.commonpath([file.parent for file in files.values()]) if files else None
    for entry in entries:
        entry.value = os.path.relpath(files[entry.value], folder)
    return model, folder


def loadable_model(source: Source, scratch: Path) -> tuple[Path, str | None]:
    """The model's own file if it is whole. Else a copy of its graph in `scratch`, and its data's folder."""
    model, folder = read_model(source)
    if folder is None:
        return source.path, None
    (scratch / "model.onnx").write_bytes(model.SerializeToString())
    return scratch / "model.onnx", folder
