"""The commands that help to write a manifest: what a model has, and what can be asked for."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from farm.cli.flags import Json, Model, OneSizeDims, single_sizes
from farm.cli.streams import show, show_json

_FIRST_MANIFEST = Path("farm.yaml")


def shapes(model: Model, dim: OneSizeDims = None, as_json: Json = False) -> None:
    """Print every value's shape in terms of the input dims."""
    from farm.inspection import shapes_of

    found = shapes_of(model, single_sizes(dim))
    if as_json:
        show_json(json.dumps(found))
    else:
        show(
            f"{name}: unknown" if shape is None else f"{name}: [{', '.join(map(str, shape))}]"
            for name, shape in found.items()
        )


def init(
    model: Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The manifest to write.")
    ] = _FIRST_MANIFEST,
) -> None:
    """Write a first manifest from a model's inputs."""
    from farm.inspection import write_starter_manifest

    write_starter_manifest(model, output.expanduser())
    show([str(output)])


def targets() -> None:
    """List the targets."""
    from farm.targets import known_targets

    known = list(known_targets())
    width = max(len(name) for name, _ in known)
    show(f"{name:<{width}}  {description}" for name, description in known)


def schema() -> None:
    """Print the JSON Schema of manifests, for editors."""
    from farm.manifest import manifest_schema

    show_json(json.dumps(manifest_schema(), indent=1))
