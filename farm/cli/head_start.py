"""Lets a private Ray get ready on another core while the command still imports the rest of the farm."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from farm.cache.folder import FolderStore
from farm.cache.location import chosen_location
from farm.dispatch.connection import Connection
from farm_runtime.errors import UsageError


@contextlib.contextmanager
def head_start(
    cache: str | None, address: str | None, slots: int | None, *, verbose: bool
) -> Iterator[Connection | None]:
    """Only with an empty cache, since a build is then sure to compile. The driver still decides when Ray starts."""
    if address not in (None, "local") or not _is_empty_folder(cache):
        yield None
        return
    connection = Connection(None, slots, verbose=verbose)
    try:
        yield connection
    finally:
        connection.end()


def _is_empty_folder(cache: str | None) -> bool:
    """What is wrong with a cache is for the build to tell."""
    with contextlib.suppress(OSError, UsageError):
        location = chosen_location(cache)
        return "://" not in location and FolderStore(Path(location)).is_empty()
    return False
