"""A cache behind an fsspec URL."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from farm.cache.store import ENTRIES, StoredFile, own_file, temporary_name
from farm_runtime.errors import UsageError, did_you_mean

T = TypeVar("T")

ANSWER_SECONDS = 15.0
"""How long a store may take to give its first answer. Drivers retry a dead address for minutes."""
TRANSFER_SECONDS = 120.0
"""How long any later request may take."""

# These show an object only once it is whole, and rename by copying.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "oss", "memory"}
_REFUSED = {
    "ftp": "its driver takes any failure for a missing file, and FTP does not reliably list a file's age",
    **dict.fromkeys(("zip", "tar", "libarchive"), "an archive cannot take new entries"),
}
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")


class RemoteStore:
    def __init__(self, url: str) -> None:
        protocols = [link.partition("://")[0] for link in url.split("::") if "://" in link]
        for protocol in protocols:
            _require_driver(protocol)
        self._url = url
        self._writes_atomically = protocols[-1] in _OBJECT_STORES
        self._connection: tuple[Any, str] | None = None
        self._one_at_a_time = threading.Lock()

    def read(self, name: str, most: int | None = None) -> bytes | None:
        def read(system: Any, root: str) -> bytes | None:
            try:
                part = {} if most is None else {"start": 0, "end": most}
                return bytes(system.cat_file(f"{root}/{name}", **part))
            except FileNotFoundError:
                return None

        return self._request(read)

    def write(self, name: str, content: bytes) -> None:
        def write(system: Any, root: str) -> None:
            path = f"{root}/{name}"
            if self._writes_atomically:
                system.pipe_file(path, content)
                return
            temporary = f"{root}/{temporary_name(name)}"
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(temporary, content)
            system.mv(temporary, path)

        self._request(write)

    def touch(self, name: str) -> None:
        """An object's time cannot be set without writing it again."""

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda system, root: system.rm_file(f"{root}/{name}"))

    def files(self) -> Iterator[StoredFile]:
        for folder in self._list(ENTRIES):
            name = f"{ENTRIES}/{_last_part(folder)}"
            for info in self._list(name) if folder["type"] == "directory" else ():
                file = own_file(f"{name}/{_last_part(info)}", info["size"] or 0, _written_at(info))
                if file and info["type"] == "file":
                    yield file

    def is_empty(self) -> bool:
        return all(file.is_temporary for file in self.files())

    def _list(self, folder: str) -> list[Mapping[str, Any]]:
        def list_afresh(system: Any, root: str) -> list[Mapping[str, Any]]:
            system.invalidate_cache()
            return list(system.ls(f"{root}/{folder}", detail=True))

        try:
            return self._request(list_afresh)
        except FileNotFoundError:
            return []

    def _request(self, request: Callable[[Any, str], T]) -> T:
        if self._connection is None:
            try:
                self._connection = _within(ANSWER_SECONDS, self._connect)
            except OSError as error:
                raise ConnectionError(error.strerror or str(error)) from error
        system, root = self._connection

        def in_turn() -> T:
            # Drivers that are not asynchronous tend to hold one connection, on which two requests would mix.
            with contextlib.nullcontext() if system.async_impl else self._one_at_a_time:
                return request(system, root)

        return _within(TRANSFER_SECONDS, in_turn)

    def _connect(self) -> tuple[Any, str]:
        system, root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        root = root.rstrip("/")
        with contextlib.suppress(FileNotFoundError, PermissionError):
            system.cat_file(f"{root}/{ENTRIES}/absent")
        return system, root


def _require_driver(protocol: str) -> None:
    if protocol in _REFUSED:
        raise UsageError(
            f"the cache cannot be at {protocol}://, because {_REFUSED[protocol]}. Use a folder or an object store"
        )
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise UsageError(f"a cache at {protocol}:// needs a package that is missing: {error}") from error
    except ValueError as error:
        nearest = did_you_mean(protocol, fsspec.available_protocols())
        raise UsageError(f'the cache\'s protocol "{protocol}" is unknown{nearest}') from error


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


def _last_part(info: Mapping[str, Any]) -> str:
    return str(info["name"]).rstrip("/").rpartition("/")[2]


def _written_at(info: Mapping[str, Any]) -> float | None:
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
