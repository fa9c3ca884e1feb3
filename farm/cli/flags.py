"""What several commands share: flags, and the way to stdout."""

from collections.abc import Iterable
from typing import Annotated

import typer

from farm.cli.text import printable

CacheFlag = Annotated[
    str | None,
    typer.Option("--cache", metavar="DIR|URL", help="By default $FARM_CACHE, or else ~/.cache/compile-farm."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def show(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))
