"""Writes variants as files for IREE's stock runtime."""

import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from farm.manifest import Pins, read_pins
from farm.model.access import Readers
from farm.output.export_folder import FLAGS, ExportFolder
from farm.reporting.explain import read_cluster_maps
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import INDEX, WEIGHTS, Variant, describe_variant, file_in
from farm_runtime.bundle.parameters import SCOPE
from farm_runtime.bundle.program import Program
from farm_runtime.bundle.stamp import FRESH_SEED, is_stampable, stamped
from farm_runtime.errors import FarmError, UsageError
from farm_runtime.serving.choice import for_target
from farm_runtime.serving.feeds import describe_port

Dims = Mapping[str, int | Sequence[int]]

_CHUNK = 16 << 20
_LISTED = 10
_LONGEST_STEM = 100


def export_variants(
    bundle: Path, folder: Path, target: str | None, dims: Dims, pins: Mapping[str, object], *, every: bool
) -> Path:
    """Returns the path of the first variant's flag file."""
    files = BundleFiles(bundle)
    variants = _choose(files.index.variants, target, dims, read_pins(pins), every=every)
    for variant in variants:
        if not variant.program.is_whole:
            raise FarmError(_obstacles(bundle, variant))
    if (folder / INDEX).exists():
        raise UsageError(
            f"{folder} holds a bundle, whose weights this would overwrite; choose another folder"
        )
    is_lone = len(variants) == 1 and not every
    names = (
        [("model.vmfb", f"run{FLAGS}")] if is_lone else [(f"{s}.vmfb", s + FLAGS) for s in _stems(variants)]
    )
    try:
        with ExportFolder(folder, [Readers.of(bundle), Readers.of(file_in(bundle, WEIGHTS))]) as export:
            export.add(WEIGHTS, _weights(files))
            written: dict[tuple[str, bytes], str] = {}
            for variant, (module, flags) in zip(variants, names, strict=True):
                code = files.module(variant)
                defaults = list(_defaults(files, variant.program, draws_seeds=is_stampable(code)))
                for default in (each for each in defaults if each not in written):
                    written[default] = f"default{len(written)}.npy"
                    export.add(written[default], [default[1]])
                default_files = [written[default] for default in defaults]
                export.add(module, [stamped(code, variant.program)])
                export.add_flags(
                    flags, _flags(variant, module, default_files), [module, WEIGHTS, *default_files]
                )
            export.publish()
    except OSError as error:
        raise FarmError(f"cannot write to {folder}: {error.strerror}") from None
    return folder / names[0][1]


def _weights(files: BundleFiles) -> Iterator[bytes]:
    length = files.index.weights_length
    return (files.read_weights(start, min(_CHUNK, length - start)) for start in range(0, length, _CHUNK))


def _defaults(files: BundleFiles, program: Program, *, draws_seeds: bool) -> Iterator[tuple[str, bytes]]:
    """For each input that a caller need not give, its name and an .npy file of what the module gets instead."""
    for port in program.main_inputs():
        if port.default is not None:
            array = files.parameter_array(port.default)
            if port.pinned is not None or (port.is_seed and draws_seeds):
                array = np.full_like(array, FRESH_SEED if port.is_seed else port.pinned)
            np.save(saved := io.BytesIO(), array)
            yield port.name, saved.getvalue()


def _flags(variant: Variant, module: str, defaults: Sequence[str]) -> list[str]:
    program = variant.program
    comments = [
        f"variant {variant}",
        *(f"input {describe_port(port)}" for port in program.main_inputs() if port.default is None),
        *(
            f"seed {port.name} is read from {name}"
            for port, name in zip(program.main_inputs(), defaults, strict=False)
            if port.is_seed
        ),
        *(f"output {describe_port(port)}" for port in program.outputs),
    ]
    return [
        *(f"# {ascii(comment)[1:-1]}" for comment in comments),
        f"--device={variant.target.driver}",
        f"--module={module}",
        f"--parameters={SCOPE}={WEIGHTS}",
        "--function=main",
        *(f"--input=@{name}" for name in defaults),
    ]


def _stems(variants: Sequence[Variant]) -> list[str]:
    """File names such as `host-length=32`. Users name targets and dims, so only safe characters are kept."""
    stems = [re.sub(r"[^A-Za-z0-9_=]+", "-", str(each))[:_LONGEST_STEM].strip("-") for each in variants]
    are_distinct = all(stems) and len({stem.lower() for stem in stems}) == len(stems)
    return stems if are_distinct else [f"{number}-{stem}" for number, stem in enumerate(stems)]


def _choose(
    variants: Sequence[Variant], target: str | None, dims: Dims, pins: Sequence[Pins], *, every: bool
) -> list[Variant]:
    """One variant for each combination of the sizes and the pins or, with `every`, all that fit."""
    sizes = [size if isinstance(size, Sequence) and size else [size] for size in dims.values()]
    bindings = (dict(zip(dims, each, strict=True)) for each in itertools.product(*sizes))
    chosen = []
    for wanted, pinned in itertools.product(bindings, pins):
        fitting = [
            each
            for each in for_target(variants, target)
            if wanted.items() <= each.dims.items() and pinned.items() <= each.program.pins().items()
        ]
        exact = [each for each in fitting if (each.dims, each.program.pins()) == (wanted, pinned)]
        choice = fitting if every or len(exact) != 1 else exact
        if not choice or (len(choice) > 1 and not every):
            flags = (
                "--target, --dim and --pin" if any(v.program.pins() for v in choice) else "--target and --dim"
            )
            several = f"several variants fit; choose with {flags}, or take them all with --all-variants"
            none = describe_variant("no variant fits", wanted, pinned)
            listed = (f"  {variant}" for variant in variants)
            raise UsageError("\n".join([f"{several if choice else none}. The bundle has:", *listed]))
        chosen += choice
    return [variant for variant in variants if any(variant is each for each in chosen)]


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
