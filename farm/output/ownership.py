"""Tells the files that a build wrote from a user's, by their content, so that it holds for a copied folder too."""

import contextlib
import hashlib
import json
import os
import re
import stat
import time
from pathlib import Path

from farm.output.renaming import IsOwn
from farm_runtime.bundle.format import CLUSTERS, INDEX, SHARDS, WEIGHTS

DATA, PAGE, TRACE = "report.json", "report.html", "trace.json"
BUNDLE_NAMES = (WEIGHTS, SHARDS, CLUSTERS, INDEX)
NAMED_BY_DIGEST = re.compile(r"[0-9a-f]{16}\.(vmfb|graph)")

HEAD_BYTES = 1 << 18
_LONGEST_WRITE_SECONDS = 60
_INDEX_KEYS = {"format", "variants", "parameters", "weights_length", "shards"}
_REPORT = rb'\{\s*"format":\s*\d+,\s*"version":\s*"[^"]*",\s*"start":'


def starts_like(pattern: bytes) -> IsOwn:
    def is_own(path: Path) -> bool:
        head = content_of(path, HEAD_BYTES)
        if head == b"":  # A power cut leaves such a file. So does a program that is about to write it.
            with contextlib.suppress(OSError):
                return time.time() - path.lstat().st_mtime > _LONGEST_WRITE_SECONDS
        return head is not None and re.match(pattern, head, re.DOTALL) is not None

    return is_own


REPORT_FILES = {
    DATA: starts_like(_REPORT),
    PAGE: starts_like(rb'<!doctype html>.*<script type="application/json" id="report">' + _REPORT),
    TRACE: starts_like(rb'\{"displayTimeUnit": "ms", "traceEvents": \[\{[^}]*"args": \{"name": "driver"\}'),
}
is_note = starts_like(rb"[\x80-\x8f]\xa6format.(\xa8contents|\xa7receipt)")
_is_cluster_map = starts_like(rb'\{\s*"format":\s*\d+,\s*"variants":\s*\[\s*\{\s*"variant":')


def content_of(path: Path, most: int = -1) -> bytes | None:
    """None for what a build cannot have written: a link, a folder, a pipe, or a file that it may not read."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                return file.read(most)
    return None


def identity(path: Path) -> tuple[int, int, int] | None:
    """None unless it is a plain file. It changes when the file is written or replaced, and not when it is moved."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((found := path.lstat()).st_mode):
            return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def bundle_files(folder: Path) -> set[str]:
    """The names of the bundle's own files. Empty if the folder holds no bundle, not even a damaged one."""
    with os.scandir(folder) as entries:
        files = {entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
    index = content_of(folder / INDEX) or b""
    keys = _keys(index)
    if keys is not None and len(keys & _INDEX_KEYS) < len(_INDEX_KEYS) - 1:
        return set()
    if keys is None and not (content_of(folder / CLUSTERS, 1) and _is_cluster_map(folder / CLUSTERS)):
        return set()

    def has_digest(name: str) -> bool:
        digest = name.partition(".")[0]
        return digest.encode() in index or hashlib.sha256(
            content_of(folder / name) or b""
        ).hexdigest().startswith(digest)

    return {
        name
        for name in files
        if name in BUNDLE_NAMES or (NAMED_BY_DIGEST.fullmatch(name) and has_digest(name))
    }


def _keys(text: bytes) -> set[str] | None:
    """None if it is no JSON."""
    if text.startswith(b'{"format":') and all(b'"%s":' % key.encode() in text for key in _INDEX_KEYS):
        return _INDEX_KEYS  # Every build asks, and a large index is slow to parse.
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return set(stored) if isinstance(stored, dict) else set()
