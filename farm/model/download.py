"""A model's files from an object store, in a temporary folder."""

import contextlib
import weakref
from pathlib import Path

from farm.model.stamp import Stamp
from farm.stores.address import Address
from farm_runtime.errors import FarmError
from workers.host.lifetime import guarded_folder


class Download:
    """The folder lasts until `discard`, or else as long as this object, and does not outlive its process."""

    def __init__(self, folder: Address) -> None:
        self.folder, held = folder, contextlib.ExitStack()
        self._copies = Path(held.enter_context(guarded_folder()))
        self.discard = weakref.finalize(self, held.close)
        self.stamps: dict[Path, Stamp] = {}
        """Of the object that each file is a copy of."""

    def file(self, name: str) -> Path | None:
        """`name` must not lead out of the folder. None if there is no such object."""
        path, address = self._copies / name, self.folder / name
        if path not in self.stamps:
            if (stamp := Stamp.at(address)) is None:
                return None
            address.download(path, stamp.size)
            if not stamp.is_current():  # Its parts may be of two versions.
                raise FarmError(f"{address} changed while it was downloaded; try again")
            self.stamps[path] = stamp
        return path
