"""The folder in which the farm keeps what it can make again."""

import os
from pathlib import Path


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "compile-farm"
