"""From what a user calls a cache to its store."""

import os
from pathlib import Path

from farm.cache.folder import FolderStore
from farm.cache.store import Store
from workers.host.user_cache import user_cache_folder


def chosen_location(given: str | Path | None) -> str:
    """A URL, or an absolute path."""
    location = os.fspath(given or os.environ.get("FARM_CACHE") or user_cache_folder()).removeprefix("file://")
    return location if "://" in location else str(Path(os.path.expanduser(location)).absolute())  # noqa: PTH111


def open_store(location: str) -> Store:
    if "://" not in location:
        return FolderStore(Path(location))
    from farm.cache.remote import RemoteStore

    return RemoteStore(location)
