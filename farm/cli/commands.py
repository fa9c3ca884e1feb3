"""The commands and their flags. Each imports what it needs only when it runs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from farm import api
from farm.cli.cache_commands import cache_app
from farm.cli.flags import CacheFlag, Json, show
from farm.errors import UsageError

app = typer.Typer(
    help="Compiles each distinct part of an ONNX model once, on Ray workers, and caches it by content.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(cache_app, name="cache")

Source = Annotated[str, typer.Argument(help="A manifest, a model's path, or hf://owner/repo/file.")]
Model = Annotated[str, typer.Argument(help="A model's path, or hf://owner/repo/file.")]
Bundle = Annotated[Path, typer.Argument(help="A folder that `farm build` wrote.")]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="NAME=V[,V...]", help="Binds a dim.")]
Targets = Annotated[list[str] | None, typer.Option("--target", metavar="T", help="See `farm targets`.")]
OneTarget = Annotated[str | None, typer.Option("--target", metavar="T", help="Only this target's variants.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="OPTION=VALUE", help="Sets an option.")]
Jobs = Annotated[list[str] | None, typer.Option("--job", metavar="NAME", help="Only these jobs; globs work.")]
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="Where the bundles and report go.")
]
Address = Annotated[
    str | None, typer.Option(metavar="A", help="A Ray cluster; without it, a private local Ray.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]


@app.command()
def build(
    source: Source,
    dim: Dims = None,
    target: Targets = None,
    settings: Settings = None,
    job: Jobs = None,
    output: Output = Path(api.DEFAULT_OUTPUT),
    cache: CacheFlag = None,
    cache_read_only: Annotated[
        bool, typer.Option("--cache-read-only", help="Never write to the cache.")
    ] = False,
    address: Address = None,
    slots: Annotated[
        int | None, typer.Option(min=1, help="Workers of the local Ray; one a core by default.")
    ] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Compare each bundle with onnxruntime.")] = False,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show Ray's output and tracebacks.")
    ] = False,
) -> None:
    """Build a bundle for each job."""
    from farm.cli.progress import progress
    from farm.cli.summary import build_summary

    with progress(quiet=quiet) as listener:
        report = api.build(
            source,
            **_selection(dim, target, settings, job),
            output=output,
            cache=cache,
            cache_read_only=cache_read_only,
            address=address,
            slots=slots,
            verify=verify,
            verbose=verbose,
            listener=listener,
        )
    show([report.model_dump_json(indent=1)] if as_json else [] if quiet else build_summary(report, output))
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def plan(
    source: Source,
    dim: Dims = None,
    target: Targets = None,
    settings: Settings = None,
    job: Jobs = None,
    output: Output = Path(api.DEFAULT_OUTPUT),
    cache: CacheFlag = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Show what a build would do and cost. Compiles nothing."""
    from farm.cli.progress import progress
    from farm.cli.summary import plan_summary

    with progress(quiet=True) as listener:
        report = api.plan(source, **_selection(dim, target, settings, job), cache=cache, listener=listener)
    show([report.model_dump_json(indent=1)] if as_json else plan_summary(report))
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def run(
    bundle: Bundle,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Where the results go.")],
    inputs: Annotated[
        Path | None, typer.Option("--input", "-i", metavar="IN.npz", help="Arrays by name.")
    ] = None,
    target: OneTarget = None,
) -> None:
    """Run a bundle on the variant that fits the inputs and this machine."""
    from farm.bundle.arrays import read_arrays, write_arrays

    session = api.load(bundle, target=target)
    results = session.run(None, read_arrays(inputs) if inputs else {})
    arrays = {port.name: array for port, array in zip(session.get_outputs(), results, strict=True)}
    write_arrays(output, arrays)
    show(f"{name}: {array.dtype} {list(array.shape)}" for name, array in arrays.items())


@app.command()
def verify(
    bundle: Bundle,
    inputs: Annotated[
        list[Path] | None, typer.Option("--input", "-i", metavar="IN.npz", help="Samples.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The source model, if it has moved.")] = None,
    target: OneTarget = None,
    as_json: Json = False,
) -> None:
    """Compare a bundle with onnxruntime on its source model."""
    result = api.verify(bundle, inputs=inputs or (), model=model, target=target)

    def lines() -> Iterable[str]:
        for each in result.variants:
            if each.agreement is None:
                yield f"{each.variant}: not run, because {each.skipped}"
            else:
                yield (
                    f"{each.variant}: {'agrees' if each.agreement.ok else 'MISMATCH'}: {each.agreement.detail};"
                    f" {each.fallback_share:.0%} of the run time is in fallback"
                )

    show([result.model_dump_json(indent=1)] if as_json else lines())
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def export(
    bundle: Bundle,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    target: OneTarget = None,
    dim: Dims = None,
) -> None:
    """Write one variant for the stock IREE runtime."""
    show([str(api.export(bundle, output, target=target, dims=_single_sizes(dim)))])


@app.command()
def shapes(model: Model, dim: Dims = None, as_json: Json = False) -> None:
    """Print every value's shape in terms of the input dims."""
    from farm.model.inspection import shapes_of

    found = shapes_of(model, _single_sizes(dim))
    if as_json:
        show([json.dumps(found)])
    else:
        show(
            f"{name}: {'unknown' if s is None else '[' + ', '.join(map(str, s)) + ']'}"
            for name, s in found.items()
        )


@app.command()
def explain(
    bundle: Bundle,
    node: Annotated[str | None, typer.Argument(help="A node's name, a glob of names, or an op.")] = None,
) -> None:
    """Say why a node is where it is or, with no node, why each shard was compiled."""
    from farm.explain import explain_misses, explain_nodes

    show(explain_misses(bundle) if node is None else explain_nodes(bundle, node))


@app.command()
def init(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The manifest to write.")] = Path(
        "farm.yaml"
    ),
) -> None:
    """Write a first manifest from a model's inputs."""
    from farm.model.inspection import write_starter_manifest

    write_starter_manifest(model, output)
    show([str(output)])


@app.command()
def targets() -> None:
    """List the targets."""
    from farm.targets import known_targets

    show(f"{name:<22}{description}" for name, description in known_targets())


@app.command()
def schema() -> None:
    """Print the JSON Schema of manifests, for editors."""
    from farm.manifest import manifest_schema

    show([json.dumps(manifest_schema(), indent=1)])


def _selection(
    dims: list[str] | None, targets: list[str] | None, settings: list[str] | None, jobs: list[str] | None
) -> dict[str, Any]:
    from farm.manifest import parse_dim_flags, parse_set_flags

    return {
        "dims": parse_dim_flags(dims or ()),
        "targets": targets or (),
        "options": parse_set_flags(settings or ()),
        "jobs": jobs or (),
    }


def _single_sizes(flags: list[str] | None) -> dict[str, int]:
    from farm.manifest import parse_dim_flags

    dims = parse_dim_flags(flags or ())
    for name, sizes in dims.items():
        if len(sizes) != 1:
            raise UsageError(f'--dim: give "{name}" one size here')
    return {name: sizes[0] for name, sizes in dims.items()}
