"""A file or a folder behind a URL. The URL holds no secret, so it may be shown, stored and sent to workers."""

import contextlib
import errno
import functools
import io
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from farm.stores.client import BUCKET_STORES, OBJECT_STORES, Client, require_driver, written_at
from farm.stores.credentials import has_credentials, without_credentials
from farm_runtime.errors import UsageError

T = TypeVar("T")

_URL = re.compile(r"(?P<origin>(?P<protocol>[A-Za-z][\w+.:-]*)://[^/]*)")
_FILE = re.compile(r"(?i)file://(localhost(?=/))?")
_NO_STORES = ("hf", "http", "https", "ftp", "zip", "tar", "libarchive")
_TAG_FIELDS = ("ETag", "etag", "generation")


class StoreError(UsageError):
    """This machine cannot do it. Another may have the route, the keys or the room."""


@dataclass(frozen=True)
class Metadata:
    size: int
    tag: str | None
    """Changes whenever the content does. None if the store has no such thing."""
    written: float | None


@dataclass(frozen=True)
class Address:
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Address":
        return Address(f"{self.url}/{name}")

    @property
    def parent(self) -> "Address":
        return Address(self.url.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def metadata(self) -> Metadata | None:
        """None if there is no such file."""
        info = self._ask("read", lambda system, path: system.info(path), or_none=True)
        return self._metadata(info) if info and info["type"] == "file" else None

    def files(self) -> dict[str, Metadata]:
        """All that are below it, by their paths from here."""

        def find(system: Any, path: str) -> dict[str, Metadata]:
            return {
                name.removeprefix(f"{path}/"): self._metadata(info)
                for name, info in system.find(path, detail=True).items()
                if name.startswith(f"{path}/") and not name.endswith("/")
            }

        return self._ask("list", find, or_none=True) or {}

    def read(self, most: int | None = None) -> bytes | None:
        return self._ask("read", lambda system, path: system.cat_file(path, end=most), or_none=True)

    def is_dir(self) -> bool:
        return self.metadata() is None

    def read_bytes(self) -> bytes:
        if (content := self.read()) is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such file", self.url)
        return content

    def open(self, _mode: str) -> io.BufferedReader:
        """As a path's does, for a file that fits in memory."""
        return io.BufferedReader(io.BytesIO(self.read_bytes()))

    def write(self, content: bytes) -> None:
        self._put(lambda system, path: system.pipe_file(path, content), len(content))

    def upload(self, file: Path) -> None:
        self._put(lambda system, path: system.put_file(str(file), path), file.stat().st_size)

    def download(self, file: Path, size: int) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._ask("download", lambda system, path: system.get_file(path, str(file)), size)

    def remove(self) -> None:
        self._ask("remove", lambda system, path: system.rm_file(path), or_none=True)

    def require_bucket(self) -> None:
        """Some stores would make a mistyped one at the first write."""

        def is_there(system: Any, path: str) -> bool:
            with contextlib.suppress(PermissionError):  # Keys may be good for a part of it only.
                system.info(path)
            return True

        bucket = Address(self._parts["origin"])
        if self._parts["protocol"] in BUCKET_STORES and not bucket._ask("reach", is_there, or_none=True):
            raise StoreError(f"cannot write to {self}: there is no bucket {bucket}; make it first")

    @property
    def _parts(self) -> re.Match[str]:
        parts = _URL.match(self.url)
        assert parts is not None
        return parts

    def _metadata(self, info: Mapping[str, Any]) -> Metadata:
        fields = ("created",) if self._parts["protocol"] == "memory" else _TAG_FIELDS
        tag = next((str(info[field]) for field in fields if info.get(field)), None)
        return Metadata(info["size"] or 0, tag, written_at(info))

    def _put(self, put: Callable[[Any, str], object], size: int) -> None:
        def in_folder(system: Any, path: str) -> None:
            if self._parts["protocol"] not in OBJECT_STORES:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            put(system, path)

        self._ask("write", in_folder, size)

    def _ask(
        self, verb: str, request: Callable[[Any, str], T], size: int = 0, *, or_none: bool = False
    ) -> T | None:
        client = _client(self._parts["origin"], frozenset(os.environ.items()))
        try:
            return client.request(lambda system, _: request(system, system._strip_protocol(self.url)), size)
        except OSError as error:
            if or_none and isinstance(error, FileNotFoundError):
                return None
            cause = without_credentials(error.strerror or str(error), "://")
            if isinstance(error, PermissionError):
                cause = f"access is denied ({cause})"
            elif verb == "download" and error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = no_temporary_room()
            raise StoreError(f"cannot {verb} {self}: {cause}") from None


def no_temporary_room() -> str:
    return f"there is no room in the temporary folder {tempfile.gettempdir()}; set TMPDIR to a larger one"


def is_url(name: str) -> bool:
    return _URL.match(name) is not None and not _FILE.match(name)


def plain_path(name: str) -> str:
    """Takes `file://` off, with the escapes that `Path.as_uri` makes, unless they are part of a file's name."""
    if not (found := _FILE.match(name)):
        return name
    path = name[found.end() :]
    return path if os.path.lexists(path) else unquote(path)


def place_of(name: str | os.PathLike[str]) -> Path | Address:
    """Of what a user wrote. It asks no store."""
    if not is_url(text := os.fspath(name)):
        return Path(plain_path(text)).expanduser()
    protocol, _, rest = text.partition("://")
    if has_credentials(text):
        raise UsageError(
            f"a {protocol}:// URL here may hold no password and no query, since bundles and reports name it;"
            " give credentials in the environment, or in fsspec's configuration"
        )
    if (protocol := protocol.lower()) in _NO_STORES or "::" in text:
        raise UsageError(
            f"{protocol}:// cannot be used here; give a path, an object store's URL such as s3://bucket/key,"
            " or for a model hf://owner/repo/file"
        )
    require_driver(protocol)
    return Address(f"{protocol}://{rest.rstrip('/')}")


def local_path(name: str | os.PathLike[str], user: str) -> Path:
    if isinstance(place := place_of(name), Address):
        raise UsageError(f"{user} needs a folder on this machine, and {place} is a URL")
    return place


@functools.lru_cache(8)
def _client(origin: str, _environment: object) -> Client:
    """A client keeps the keys that it first saw, so other variables get another."""
    return Client(origin)
