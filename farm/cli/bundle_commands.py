"""The commands that take a bundle."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farm import api
from farm.cli.flags import Bundle, Json, MovedModel, OneTarget
from farm.cli.streams import show, show_result, tell

if TYPE_CHECKING:
    from farm.verifying.verify import Verification

_MOST_BRANCHES = 20


def run(
    bundle: Bundle,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.npz", help="Where the results go.")],
    inputs: Annotated[
        str | None, Option("--input", "-i", metavar="IN.npz", help="Arrays, by the model's input names.")
    ] = None,
    target: OneTarget = None,
) -> None:
    """Run a bundle, on the variant that fits."""
    from farm.output.store import local_bundle
    from farm.verifying.arrays import read_arrays, write_arrays

    with local_bundle(bundle) as path:
        session = api.load(path, target=target)
        results = session.run(None, read_arrays(inputs) if inputs else {})
    arrays = {port.name: array for port, array in zip(session.get_outputs(), results, strict=True)}
    write_arrays(output, arrays)
    show(f"{name}: {array.dtype} {list(array.shape)}" for name, array in arrays.items())


def verify(
    bundle: Bundle,
    inputs: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="IN.npz", help="Sample inputs; without any, generated ones."),
    ] = None,
    model: MovedModel = None,
    target: OneTarget = None,
    tolerance: Annotated[
        float | None,
        Option("--tolerance", metavar="T", help="Judge by numpy.allclose, with T as rtol and atol."),
    ] = None,
    max_relative_error: Annotated[
        str | None,
        Option("--max-relative-error", metavar="E", help="Judge by each output's relative error, as in 2%."),
    ] = None,
    min_cosine: Annotated[
        float | None, Option("--min-cosine", metavar="C", help="Judge by each output's cosine similarity.")
    ] = None,
    min_row_cosine: Annotated[
        float | None, Option("--min-row-cosine", metavar="C", help="The same, for each item of the batch.")
    ] = None,
    reference: Annotated[
        str | None, Option("--reference", metavar="MODEL", help="Judge against this model, not the source.")
    ] = None,
    outputs: Annotated[
        list[str] | None, Option("--outputs", metavar="NAME[,NAME...]", help="Judge only these; globs work.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare a bundle with onnxruntime on its source model."""
    result = api.verify(
        bundle,
        inputs=inputs or (),
        model=model,
        target=target,
        tolerance=tolerance,
        max_relative_error=max_relative_error,
        min_cosine=min_cosine,
        min_row_cosine=min_row_cosine,
        reference=reference,
        outputs=[name.strip() for flag in outputs or () for name in flag.split(",")],
    )
    show_result(result, as_json, _verdicts(result))
    raise Exit(0 if result.ok else 1)


def export(
    bundle: Bundle,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    target: OneTarget = None,
    dim: Annotated[
        list[str] | None, Option("--dim", metavar="NAME=V[,V...]", help="Take the variant of each size.")
    ] = None,
    pin: Annotated[
        list[str] | None, Option("--pin", metavar="INPUT=V[,V...]", help="Take the variant of each value.")
    ] = None,
    all_variants: Annotated[bool, Option("--all-variants", help="Take every variant that fits.")] = False,
) -> None:
    """Write variants for the stock IREE runtime, with the weights once."""
    from farm.manifest import parse_dim_flags, parse_pin_flags

    dims, pins = parse_dim_flags(dim or ()), parse_pin_flags(pin or ())
    flags = api.export(bundle, output, target=target, dims=dims, pins=pins, all_variants=all_variants)
    os.umask(umask := os.umask(0o077))
    if 0o066 & ~umask & ~(mode := flags.stat().st_mode & 0o777):
        tell(f"the files have mode {mode:03o}, to be no more open than the bundle")
    show([str(flags)])


def explain(
    bundle: Bundle,
    node: Annotated[str | None, Argument(help="A node's name, a glob of names, or an op.")] = None,
) -> None:
    """Say why a node is where it is, or why a shard was compiled.

    With no node, it goes through the shards of the last build, and names what changed in each one's key.
    """
    from farm.output.store import local_bundle
    from farm.reporting.explain import explain_misses, explain_nodes

    with local_bundle(bundle, explaining=True) as path:
        show(explain_misses(path) if node is None else explain_nodes(path, node))


def _verdicts(result: "Verification") -> Iterator[str]:
    for each in result.variants:
        if each.agreement is None:
            yield f"{each.variant}: not run, because {each.skipped}"
            yield from (f"  misses {gate.gate}: it cannot be measured" for gate in each.gates)
            continue
        share = f"; {each.fallback_share:.0%} of the run time is in fallback" if each.fallback_share else ""
        passed = "passes its gates" if each.agreement.by_gates else "agrees with onnxruntime"
        yield f"{each.variant}: {passed if each.agreement.ok else 'MISMATCH'}: {each.agreement.detail}{share}"
        yield from (f"  {gate}" for gate in each.gates)
        yield from (f"  not taken: {branch}" for branch in each.untaken_branches[:_MOST_BRANCHES])
        if (more := len(each.untaken_branches) - _MOST_BRANCHES) > 0:
            yield f"  and {more:,} more; --json lists them all"
