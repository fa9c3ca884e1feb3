"""Measuring, pruning and checking a store. A build beside these sees at worst a miss."""

import hashlib
import time
from dataclasses import dataclass

from farm.cache.entry_format import HEAD, Unusable, decode
from farm.cache.store import Store, StoredFile

_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Stats:
    entries: int
    total_bytes: int
    least_recent_use: float | None
    """Seconds since the epoch, as is `most_recent_use`. None if no entry has a time."""
    most_recent_use: float | None


@dataclass(frozen=True)
class Pruned:
    removed: int
    freed_bytes: int
    kept: int
    kept_bytes: int
    temporary_files_removed: int


@dataclass(frozen=True)
class Verified:
    sound: int
    newer: int
    """Entries of a later release, which are left alone."""
    damaged: tuple[str, ...]
    """File names, from the cache's root."""
    removed: int


def measure(store: Store) -> Stats:
    entries = [file for file in store.files() if not file.is_temporary]
    uses = [entry.last_used for entry in entries if entry.last_used is not None]
    total_bytes = sum(entry.size for entry in entries)
    return Stats(len(entries), total_bytes, min(uses, default=None), max(uses, default=None))


def prune(store: Store, max_bytes: int | None, older_than_seconds: float | None) -> Pruned:
    now = time.time()
    ages = {file: 0 if file.last_used is None else now - file.last_used for file in store.files()}
    if older_than_seconds is not None and any(file.last_used is None for file in ages):
        raise OSError("it does not say how old its files are, so it can be pruned only by size")
    files = sorted(ages, key=ages.__getitem__, reverse=True)
    abandoned = [file for file in files if file.is_temporary and ages[file] > _ABANDONED_AFTER_SECONDS]
    for file in abandoned:
        store.remove(file.name)

    entries = [file for file in files if not file.is_temporary]
    total_bytes = kept_bytes = sum(entry.size for entry in entries)
    removed = strangers = 0
    for entry in entries:
        too_old = older_than_seconds is not None and ages[entry] > older_than_seconds
        too_full = max_bytes is not None and kept_bytes > max_bytes
        if not (too_old or too_full):
            break
        kept_bytes -= entry.size
        if _starts_like_an_entry(store, entry):
            store.remove(entry.name)
            removed += 1
        else:
            strangers += 1
            total_bytes -= entry.size
    kept = len(entries) - removed - strangers
    return Pruned(removed, total_bytes - kept_bytes, kept, kept_bytes, len(abandoned))


def verify(store: Store, repair: bool) -> Verified:
    sound = newer = 0
    damaged = []
    for file in store.files():
        if file.is_temporary or (stored := store.read(file.name)) is None:
            continue
        match decode(stored, file.digest):
            case Unusable.DAMAGED if hashlib.sha256(stored).hexdigest() == file.digest:
                pass  # Another program's store, which names a file after its content. Ours names it after its key.
            case Unusable.DAMAGED:
                damaged.append(file.name)
                if repair:
                    store.remove(file.name)
            case Unusable.NEWER:
                newer += 1
            case _:
                sound += 1
    return Verified(sound, newer, tuple(sorted(damaged)), len(damaged) if repair else 0)


def _starts_like_an_entry(store: Store, file: StoredFile) -> bool:
    """Other programs name files after digests too."""
    return not file.size or HEAD.startswith(store.read(file.name, len(HEAD)) or b"")
