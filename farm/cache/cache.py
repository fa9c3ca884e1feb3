"""The cache as a build sees it: it may miss, but it never fails and never gives a wrong entry."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

from farm.cache import upkeep
from farm.cache.entry_format import MAX_PAYLOAD_BYTES, CacheEntry, Unusable, decode, encode
from farm.cache.key import Key
from farm.cache.location import chosen_location, open_store
from farm.cache.store import entry_name
from farm.stores.credentials import without_credentials
from farm_runtime.errors import FarmError, UsageError


class Cache:
    """Safe to share between threads, processes and machines."""

    def __init__(
        self, location: str | Path | None, *, read_only: bool = False, warn: Callable[[str], None]
    ) -> None:
        """`location` is a folder or an fsspec URL. None means $FARM_CACHE, or else the user's own."""
        self._secret_location = chosen_location(location)
        self.location = without_credentials(self._secret_location, self._secret_location)
        """Fit to be shown."""
        self.read_only = read_only
        self._store = open_store(self._secret_location)
        self._warn = warn
        self._lock = threading.Lock()
        self._can_read = True
        self._can_write = not read_only
        self._has_warned = False

    def get(self, key: Key) -> bytes | None:
        return self.at_digest(key.digest)

    def at_digest(self, digest: str) -> bytes | None:
        entry = self._entry(digest)
        if not isinstance(entry, CacheEntry):
            return None
        if not self.read_only:
            self._store.touch(entry_name(digest))
        return entry.payload

    def put(self, key: Key, payload: bytes) -> None:
        """Leaves a sound entry as it is, and replaces a damaged one."""
        if len(payload) >= MAX_PAYLOAD_BYTES:
            return
        is_wanted = self._can_write and self._entry(key.digest) in (None, Unusable.DAMAGED)
        if not (is_wanted and self._can_write):  # The read may have found the store out of reach.
            return
        try:
            self._store.write(entry_name(key.digest), encode(key, payload))
        except OSError as error:
            self._can_write = False
            self._can_read &= not isinstance(error, TimeoutError)
            self._warn_once(f"cannot write to {self._failure(error)}; what is compiled now is not kept")

    def is_empty(self) -> bool:
        """True only if every `get` would miss. A store that may be read but not listed is not empty."""
        if not self._can_read:
            return True
        try:
            return self._store.is_empty()
        except (TimeoutError, ConnectionError) as error:
            self._stop_using(error)
        except OSError:
            self.get(Key("absent", {}))  # Finds out whether reading fails too.
        return not self._can_read

    def stats(self) -> upkeep.Stats:
        with self._failing_loudly():
            return upkeep.measure(self._store)

    def prune(
        self, max_bytes: int | None = None, older_than: timedelta | float | None = None
    ) -> upkeep.Pruned:
        """Removes the entries unused for `older_than` (a number is seconds), then the least recently used."""
        self._require_writable()
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if (max_bytes or 0) < 0 or (seconds or 0) < 0:
            raise UsageError("the size and the age to prune to cannot be negative")
        with self._failing_loudly():
            return upkeep.prune(self._store, max_bytes, seconds)

    def verify(self, repair: bool = False) -> upkeep.Verified:
        """Reads every entry. With `repair`, removes the damaged ones."""
        if repair:
            self._require_writable()
        with self._failing_loudly():
            return upkeep.verify(self._store, repair)

    def _entry(self, digest: str) -> CacheEntry | Unusable | None:
        if not self._can_read:
            return None
        try:
            stored = self._store.read(entry_name(digest))
        except PermissionError as error:
            # May hold for this entry alone: S3 gives it for an absent one to those who may not list.
            self._warn_once(f"cannot read from {self._failure(error)}; that counts as a miss")
            return None
        except OSError as error:
            self._stop_using(error)
            return None
        return None if stored is None else decode(stored, digest)

    def _stop_using(self, error: OSError) -> None:
        self._can_read = self._can_write = False
        self._warn_once(f"cannot read {self._failure(error)}; going on without it")

    def _warn_once(self, message: str) -> None:
        with self._lock:
            is_first, self._has_warned = not self._has_warned, True
        if is_first:
            self._warn(message)

    def _require_writable(self) -> None:
        if self.read_only:
            raise UsageError(f"the cache at {self.location} was opened read-only")

    @contextlib.contextmanager
    def _failing_loudly(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FarmError(f"cannot use {self._failure(error)}") from None

    def _failure(self, error: OSError) -> str:
        cause = without_credentials(error.strerror or str(error), self._secret_location)
        return f"the cache at {self.location}: {cause}"
