"""Requests to an fsspec file system, each with a time limit and one type of error."""

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from farm_runtime.errors import UsageError, did_you_mean

T = TypeVar("T")

ANSWER_SECONDS = 15.0
"""How long a store may take to give its first answer. Drivers retry a dead address for minutes."""
TRANSFER_SECONDS = 120.0
"""How long any later request may take, besides the time for a file's bytes."""

BUCKET_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "oss"}
OBJECT_STORES = {*BUCKET_STORES, "memory"}
"""These have no folders, show an object only once it is whole, and rename by copying."""
_LEAST_BYTES_PER_SECOND = 256 << 10
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")


class Client:
    """It raises only OSError, whose text may hold credentials."""

    def __init__(self, url: str) -> None:
        self._url, self.protocol = url, protocols_of(url)[-1]
        self._connection: tuple[Any, str] | None = None
        self._one_at_a_time = threading.Lock()

    def request(self, request: Callable[[Any, str], T], size: int = 0) -> T:
        """`request` gets the file system, and the URL's path in it."""
        try:
            system, root = self._connection or _within(ANSWER_SECONDS, self._connect)
        except OSError as error:
            raise ConnectionError(error.strerror or str(error)) from error

        def in_turn() -> T:
            # Drivers that are not asynchronous tend to hold one connection, on which two requests would mix.
            with contextlib.nullcontext() if system.async_impl else self._one_at_a_time:
                system.invalidate_cache()
                return request(system, root)

        return _within(TRANSFER_SECONDS + size // _LEAST_BYTES_PER_SECOND, in_turn)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        with self._one_at_a_time:
            if self._connection is None:
                system, root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
                if self.protocol in BUCKET_STORES:  # Or one thread's listing would answer another's request.
                    system.dircache.use_listings_cache = False
                root = root.rstrip("/")
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    system.cat_file(f"{root}/.farm/absent")
                self._connection = system, root
            return self._connection


def protocols_of(url: str) -> list[str]:
    return [link.partition("://")[0] for link in url.split("::") if "://" in link]


def require_driver(protocol: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        extra = "; compile-farm's extra `s3` brings it" * protocol.startswith("s3")
        raise UsageError(f"{protocol}:// needs a package that is missing: {error}{extra}") from error
    except ValueError as error:
        nearest = did_you_mean(protocol, fsspec.available_protocols())
        raise UsageError(f'the protocol "{protocol}" is unknown{nearest}') from error


def written_at(info: Mapping[str, Any]) -> float | None:
    """Each driver has its own name and type for it."""
    for field in _TIME_FIELDS:
        match info.get(field):
            case datetime() as moment:
                return moment.timestamp()
            case int() | float() as seconds:
                return float(seconds)
            case str() as text:
                with contextlib.suppress(ValueError):
                    return datetime.fromisoformat(text).timestamp()
    return None


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Drivers share no setting for timeouts, and no type of error. A daemon thread never delays the exit."""
    outcome: queue.SimpleQueue[tuple[T] | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put((work(),))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        result = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"no answer in {seconds:g} s") from None
    if isinstance(result, OSError):
        raise result
    if isinstance(result, Exception):
        raise OSError(str(result) or type(result).__name__) from result
    return result[0]
