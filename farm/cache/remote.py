"""A cache behind an fsspec URL."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from farm.cache.store import ENTRIES, StoredFile, own_file, temporary_name
from farm.stores.client import OBJECT_STORES, Client, protocols_of, require_driver, written_at
from farm_runtime.errors import UsageError

_REFUSED = {
    "ftp": "its driver takes any failure for a missing file, and FTP does not reliably list a file's age",
    **dict.fromkeys(("zip", "tar", "libarchive"), "an archive cannot take new entries"),
}


class RemoteStore:
    def __init__(self, url: str) -> None:
        for protocol in protocols_of(url):
            if why := _REFUSED.get(protocol):
                raise UsageError(
                    f"the cache cannot be at {protocol}://, because {why}. Use a folder or an object store"
                )
            require_driver(protocol)
        client = Client(url)
        self._request, self._writes_atomically = client.request, client.protocol in OBJECT_STORES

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
                file = own_file(f"{name}/{_last_part(info)}", info["size"] or 0, written_at(info))
                if file and info["type"] == "file":
                    yield file

    def is_empty(self) -> bool:
        return all(file.is_temporary for file in self.files())

    def _list(self, folder: str) -> list[Mapping[str, Any]]:
        try:
            return self._request(lambda system, root: list(system.ls(f"{root}/{folder}", detail=True)))
        except FileNotFoundError:
            return []


def _last_part(info: Mapping[str, Any]) -> str:
    return str(info["name"]).rstrip("/").rpartition("/")[2]
