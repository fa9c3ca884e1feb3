"""Answers about one model that need no build."""

import os
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from farm.checkpoints.finding import find_onnx
from farm.manifest import Job, read_jobs, starter_manifest
from farm.model.skeleton import read_skeleton
from farm.stores.address import is_url
from farm_runtime.errors import UsageError
from passes.graph.edges import GraphError
from passes.runner import PassRunner
from passes.shapes import ShapeAnalysis, ShapeError, Unknown, bind_dims
from workers.planning.loading.load import load_graph
from workers.planning.preparing.prepare import dim_names, require_dims


def shapes_of(model_name: str, dims: Mapping[str, int]) -> dict[str, list[int | str] | None]:
    """For each value of the main graph; None where even the rank is unknown."""
    job, model = _open(model_name)
    graph = model.graph
    require_dims(graph, dims, job.brief)
    bind_dims(model, dims)
    analysis = ShapeAnalysis(model)
    values = [
        *graph.inputs,
        *graph.initializers.values(),
        *(value for node in graph for value in node.outputs),
    ]
    try:
        found = {value.name: analysis.shape(value) for value in values if value.name}
    except (ShapeError, GraphError) as error:
        raise UsageError(f"{model_name}: {error}") from None
    return {
        name: None
        if isinstance(shape, Unknown)
        else [str(d) if d.constant is None else d.constant for d in shape]
        for name, shape in found.items()
    }


def write_starter_manifest(model_name: str, path: Path) -> None:
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError(f"{path}: the manifest is written in YAML; end its name in .yaml")
    job, model = _open(model_name)
    place = job.model if is_url(job.model) else os.path.relpath(job.model, path.absolute().parent)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(starter_manifest(place, job.name, dim_names(model.graph)))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; name another file with -o") from None


def _open(model_name: str) -> tuple[Job, ir.Model]:
    batch = read_jobs(model_name)
    if batch.from_manifest:
        raise UsageError(f"{model_name} is a manifest; name one model")
    (job,) = batch.jobs
    model, _ = load_graph(read_skeleton(find_onnx(job.model)), PassRunner(), upgrade=False)
    try:
        model.graph.sort()
    except ValueError:
        raise UsageError(f"{model_name}: not a valid model: its nodes form a cycle") from None
    return job, model
