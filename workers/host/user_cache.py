"""The folder in which the farm keeps what it can make again."""

import os
from pathlib import Path

from farm_runtime.errors import UsageError


def user_cache_folder() -> Path:
    """Raises UsageError for a user with no home, as in a container that runs under an arbitrary uid."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if folder.parts[0] == "~":
        raise UsageError("this user has no home folder; name a cache with --cache or $FARM_CACHE")
    return folder / "compile-farm"
