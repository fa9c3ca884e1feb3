"""The arguments and flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

from farm_runtime.errors import UsageError

Source = Annotated[str, Argument(help="A manifest, a model's path or URL, or hf://owner/repo[/file].")]
Model = Annotated[str, Argument(help="A model's path or URL, or hf://owner/repo/file.")]
Bundle = Annotated[str, Argument(help="A job's folder that `farm build` wrote, or its URL.")]

Dims = Annotated[
    list[str] | None, Option("--dim", metavar="NAME=V[,V...]", help="Bind a dim; each size is a variant.")
]
Pins = Annotated[
    list[str] | None,
    Option("--pin", metavar="INPUT=V[,V...]", help="Fix an input's value; each value is a variant."),
]
OneSizeDims = Annotated[list[str] | None, Option("--dim", metavar="NAME=V", help="Give a dim its size.")]
Targets = Annotated[
    list[str] | None, Option("--target", metavar="T", help="Build for T; see `farm targets`.")
]
OneTarget = Annotated[str | None, Option("--target", metavar="T", help="Use only this target's variants.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="OPTION=VALUE", help="Set an option.")]
Gates = Annotated[
    list[str] | None,
    Option("--expect", metavar="KEY=VALUE", help="Set a gate, such as max_fallback_nodes=0."),
]
Samples = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="IN.npz",
        help="Sample inputs to verify on and for gates; repeat it for more.",
    ),
]
Padding = Annotated[
    str | None, Option("--padding", metavar="INPUT", help="Skip the positions where this mask is 0.")
]
Jobs = Annotated[list[str] | None, Option("--job", metavar="NAME", help="Take only these jobs; globs work.")]
CacheFlag = Annotated[
    str | None,
    Option("--cache", metavar="DIR|URL", help="By default $FARM_CACHE, or else ~/.cache/compile-farm."),
]
MovedModel = Annotated[
    str | None, Option("--model", metavar="MODEL", help="The source model, if it has moved.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def single_sizes(flags: list[str] | None) -> dict[str, int]:
    from farm.manifest import parse_dim_flags

    dims = parse_dim_flags(flags or ())
    for name, sizes in dims.items():
        if len(sizes) != 1:
            raise UsageError(f'--dim: give "{name}" one size here')
    return {name: sizes[0] for name, sizes in dims.items()}
