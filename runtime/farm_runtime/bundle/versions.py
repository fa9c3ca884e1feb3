"""A bundle as a build leaves it in an object store: a folder for each version, and a marker for each whole one.

The marker with the highest number counts. Its name says all, because a sync tool may skip a file that was rewritten
with the same size, and may keep files that have gone.
"""

import re
from collections.abc import Iterable

VERSION = "[0-9a-f]{12}-[0-9a-f]{8}"
"""The name of a version's folder: its build's, and its own."""
_MARKER = re.compile(rf"version-([0-9]{{9}})-({VERSION})")


def latest_marker(names: Iterable[str]) -> str:
    """Empty if there is none."""
    return max(filter(_MARKER.fullmatch, names), default="")


def version_of(marker: str) -> str:
    """Empty for any other name."""
    return found[2] if (found := _MARKER.fullmatch(marker)) else ""


def next_marker(names: Iterable[str], version: str) -> str:
    latest = _MARKER.fullmatch(latest_marker(names))
    return f"version-{int(latest[1]) + 1 if latest else 1:09}-{version}"
