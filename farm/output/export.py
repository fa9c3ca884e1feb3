"""Writes one variant as files for IREE's stock runtime."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from farm.reporting.explain import read_cluster_maps
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import INDEX, WEIGHTS, Variant, file_in
from farm_runtime.bundle.parameters import SCOPE
from farm_runtime.errors import FarmError, UsageError
from farm_runtime.serving.choice import for_target
from farm_runtime.serving.feeds import describe_port

_MODULE, _FLAGS = "model.vmfb", "run.flags"
_LISTED = 10


def export_variant(bundle: Path, folder: Path, target: str | None, dims: Mapping[str, int]) -> Path:
    files = BundleFiles(bundle)
    variant = _choose(files.index.variants, target, dims)
    if not variant.program.is_whole:
        raise FarmError(_obstacles(bundle, variant))
    if (folder / INDEX).exists():
        raise UsageError(
            f"{folder} holds a bundle, whose weights this would overwrite; choose another folder"
        )
    ports = variant.program.main_inputs()
    defaults = {f"default{n}.npy": port.default for n, port in enumerate(ports) if port.default is not None}
    lines = [
        *(f"# input {ascii(describe_port(port))[1:-1]}" for port in ports if port.default is None),
        *(f"# output {ascii(describe_port(port))[1:-1]}" for port in variant.program.outputs),
        f"--device={variant.target.driver}",
        f"--module={_MODULE}",
        f"--parameters={SCOPE}={WEIGHTS}",
        "--function=main",
        *(f"--input=@{name}" for name in defaults),
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MODULE).write_bytes(files.module(variant))
        shutil.copyfile(file_in(bundle, WEIGHTS), folder / WEIGHTS)
        for name, number in defaults.items():
            np.save(folder / name, files.parameter_array(number))
        (folder / _FLAGS).write_text("\n".join([*lines, ""]))
    except OSError as error:
        raise FarmError(f"cannot write to {folder}: {error.strerror}") from None
    return folder / _FLAGS


def _choose(variants: tuple[Variant, ...], target: str | None, dims: Mapping[str, int]) -> Variant:
    fitting = [each for each in for_target(variants, target) if dims.items() <= each.dims.items()]
    exact = [each for each in fitting if each.dims == dims]
    for choice in (fitting, exact):
        if len(choice) == 1:
            return choice[0]
    problem = "several variants fit; choose one with --target and --dim" if fitting else "no variant fits"
    raise UsageError("\n".join([f"{problem}. The bundle has:", *(f"  {variant}" for variant in variants)]))


def _obstacles(bundle: Path, variant: Variant) -> str:
    (clusters,) = (each for each in read_cluster_maps(bundle) if each.variant == str(variant))
    lines = [
        f'  "{name}" ({op}): {group.why}'
        for group in clusters.groups
        if not group.shard
        for name, op in group.nodes
    ]
    if not lines:
        return f"variant {variant} has an input or output of a type that IREE's runtime lacks"
    head = f"variant {variant} cannot be exported, because {len(lines)} of its nodes run on onnxruntime:"
    return "\n".join([head, *lines[:_LISTED], *(["  ..."] if len(lines) > _LISTED else [])])
