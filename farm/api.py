"""The verbs of the Python API. Each imports what it needs only when it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm_runtime import load as load

if TYPE_CHECKING:
    from farm.events import Listener
    from farm.manifest import Job
    from farm.reporting.report import Report
    from farm.verifying.verify import Verification

StrPath = str | os.PathLike[str]
Sample = StrPath | Mapping[str, Any]
"""An `.npz` file or its URL, or arrays by input name."""
Model = Any
"""An `onnx.ModelProto`, an `onnx_ir.Model` or a `torch.onnx.ONNXProgram`, whose packages may not be imported here."""
DEFAULT_OUTPUT = "build"


def build(
    source: StrPath | Model,
    *,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    pins: Mapping[str, object] | None = None,
    targets: str | Sequence[str] = (),
    options: Mapping[str, object] | None = None,
    expect: Mapping[str, object] | None = None,
    padding: str | None = None,
    jobs: str | Sequence[str] = (),
    name: str | None = None,
    inputs: Sample | Sequence[Sample] = (),
    output: StrPath = DEFAULT_OUTPUT,
    cache: StrPath | None = None,
    cache_read_only: bool = False,
    address: str | None = None,
    slots: int | None = None,
    verify: bool = False,
    bench: bool = False,
    verbose: bool = False,
    listener: Listener | None = None,
) -> Report:
    """Builds a manifest or one model, and writes `output/<job>/` and `output/report.json`.

    Raises UsageError for a bad manifest, or a lone job's bad model or dims. Any other failure of a job is
    in the report. With no `address`, it uses the Ray that this program has joined, or else a private one.
    """
    from farm.building.driver import Driver
    from farm.stores.address import place_of

    batch = _jobs(source, dims, pins, targets, options, expect, padding, jobs, name)
    samples = tuple(each if isinstance(each, Mapping) else _file(each) for each in _samples(inputs))
    driver = Driver(
        [replace(job, inputs=samples or job.inputs) for job in batch],
        listener or _ignore,
        cache=None if cache is None else os.fspath(cache),
        cache_read_only=cache_read_only,
        address=address,
        slots=slots,
        verbose=verbose,
    )
    return driver.build(place_of(output), verify=verify, bench=bench)


def plan(
    source: StrPath | Model,
    *,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    pins: Mapping[str, object] | None = None,
    targets: str | Sequence[str] = (),
    options: Mapping[str, object] | None = None,
    expect: Mapping[str, object] | None = None,
    padding: str | None = None,
    jobs: str | Sequence[str] = (),
    name: str | None = None,
    cache: StrPath | None = None,
    listener: Listener | None = None,
) -> Report:
    """What `build` would do. It compiles nothing and writes nothing; shards still to compile are "pending"."""
    from farm.building.driver import Driver

    batch = _jobs(source, dims, pins, targets, options, expect, padding, jobs, name)
    return Driver(batch, listener or _ignore, cache=None if cache is None else os.fspath(cache)).plan()


def verify(
    bundle: StrPath,
    *,
    inputs: Sample | Sequence[Sample] = (),
    model: StrPath | None = None,
    target: str | None = None,
    tolerance: float | None = None,
    max_relative_error: float | str | None = None,
    min_cosine: float | None = None,
    min_row_cosine: float | None = None,
    reference: StrPath | None = None,
    outputs: str | Sequence[str] = (),
) -> Verification:
    """Compares a bundle with onnxruntime on its source `model`, on the given inputs or on generated ones.

    The four accuracy gates replace the usual rule. They judge the `outputs` against `reference`, if given.
    """
    from farm.manifest import read_expect
    from farm.output.store import local_bundle
    from farm.verifying.verify import verify_bundle

    asked = {
        "tolerance": tolerance,
        "max_relative_error": max_relative_error,
        "min_cosine": min_cosine,
        "min_row_cosine": min_row_cosine,
        "reference": None if reference is None else os.fspath(reference),
        "outputs": outputs or None,
    }
    expect = read_expect({key: value for key, value in asked.items() if value is not None})
    with local_bundle(bundle) as path:
        return verify_bundle(
            path, _samples(inputs), None if model is None else os.fspath(model), target, expect
        )


def export(
    bundle: StrPath,
    output: StrPath,
    *,
    target: str | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    pins: Mapping[str, object] | None = None,
    all_variants: bool = False,
) -> Path:
    """Writes variants for the stock IREE runtime, with the weights once. Returns the first one's flag file."""
    from farm.output.export import export_variants
    from farm.output.store import local_bundle
    from farm.stores.address import local_path

    folder = local_path(output, "an export")
    with local_bundle(bundle) as path:
        return export_variants(path, folder, target, dims or {}, pins or {}, every=all_variants)


def _jobs(
    source: object,
    dims: Mapping[str, int | Sequence[int]] | None,
    pins: Mapping[str, object] | None,
    targets: str | Sequence[str],
    options: Mapping[str, object] | None,
    expect: Mapping[str, object] | None,
    padding: str | None,
    only: str | Sequence[str],
    name: str | None,
) -> tuple[Job, ...]:
    from farm.manifest import read_jobs

    targets, only = ([each] if isinstance(each, str) else each for each in (targets, only))
    return read_jobs(
        source,
        dims=dims or {},
        pins=pins or {},
        targets=targets,
        options=options or {},
        expect=expect or {},
        padding=padding,
        only=only,
        name=name,
    ).jobs


def _samples(inputs: Sample | Sequence[Sample]) -> Sequence[Sample]:
    return [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs


def _file(name: StrPath) -> Path | str:
    from farm.stores.address import place_of

    return place if isinstance(place := place_of(name), Path) else str(place)


def _ignore(event: object) -> None:
    pass
