"""From what a user calls a cache to its store, and to a name for it that gives no secret away."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from farm.cache.folder import FolderStore
from farm.cache.store import Store
from workers.host.user_cache import user_cache_folder

_USER = re.compile(r"(?<=://)(\S*)@")
_QUERY = re.compile(r"\?(\S+)")


def chosen_location(given: str | Path | None) -> str:
    """A URL, or an absolute path."""
    location = os.fspath(given or os.environ.get("FARM_CACHE") or user_cache_folder()).removeprefix("file://")
    return location if "://" in location else str(Path(os.path.expanduser(location)).absolute())  # noqa: PTH111


def open_store(location: str) -> Store:
    if "://" not in location:
        return FolderStore(Path(location))
    from farm.cache.remote import RemoteStore

    return RemoteStore(location)


def without_credentials(text: str, location: str) -> str:
    """A driver's message may quote the URL, a URL of its own making, or the password alone."""
    if "://" not in location:
        return text
    secrets = [user.partition(":")[2] or user for user in _USER.findall(location)] + _QUERY.findall(location)
    text = _QUERY.sub("", _USER.sub("", text))
    for secret in filter(None, secrets):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text
