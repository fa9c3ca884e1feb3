"""`farm cache`. All three are safe beside a running build."""

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farm.cli.flags import CacheFlag, Json
from farm.cli.streams import show, show_json, tell
from farm.reporting.text import size
from farm_runtime.errors import UsageError

if TYPE_CHECKING:
    from farm.cache import Cache

cache_app = typer.Typer(help="Measure, prune or verify a cache.", no_args_is_help=True, rich_markup_mode=None)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DEFAULT_AGE = "30d"


@cache_app.command()
def stats(cache: CacheFlag = None, as_json: Json = False) -> None:
    """Count the entries and their bytes."""
    opened = _open(cache)
    found = opened.stats()
    _show(found, as_json, f"{opened.location}: {found.entries:,} entries, {size(found.total_bytes)}")


@cache_app.command()
def prune(
    cache: CacheFlag = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep the most recently used: 10GB.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove what is unused for: 12h, 7d.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Remove entries; with no flag, those unused for 30 days."""
    age = _DEFAULT_AGE if older_than is None and max_size is None else older_than
    most_bytes = None if max_size is None else _bytes(max_size)
    done = _open(cache).prune(most_bytes, None if age is None else _seconds(age))
    removed = f"removed {done.removed:,} entries, {size(done.freed_bytes)}"
    _show(done, as_json, f"{removed}; kept {done.kept:,}, {size(done.kept_bytes)}")


@cache_app.command()
def verify(
    cache: CacheFlag = None,
    repair: Annotated[bool, typer.Option("--repair", help="Remove the damaged entries.")] = False,
    as_json: Json = False,
) -> None:
    """Check every entry's checksum. Exits 1 if a damaged one is left."""
    found = _open(cache).verify(repair)
    counts = f"{found.sound:,} sound, {len(found.damaged)} damaged, {found.newer} of a later release"
    _show(
        found, as_json, *(f"{'removed' if repair else 'damaged'}: {name}" for name in found.damaged), counts
    )
    raise typer.Exit(1 if found.damaged and not repair else 0)


def _open(location: str | None) -> "Cache":
    from farm.cache import Cache

    return Cache(location, warn=lambda message: tell(f"warning: {message}"))


def _show(result: Any, as_json: bool, *lines: str) -> None:
    if as_json:
        show_json(json.dumps(dataclasses.asdict(result)))
    else:
        show(lines)


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        raise UsageError(f'--max-size: "{text}" is no size; write it like 500MB or 10GiB') from None


def _seconds(text: str) -> float:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw])", text.strip().lower())
    if parts is None:
        raise UsageError(f'--older-than: "{text}" is no age; write it like 90s, 12h or 7d')
    return float(parts[1]) * _SECONDS[parts[2]]
