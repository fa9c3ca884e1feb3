"""A job's files, from a worker: fetched from their source, found in a shared folder, or else got through Ray."""

import contextlib
import itertools
import os
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from farm.building.away.caller import Caller
from farm.building.away.commission import CHUNK_BYTES, Commission, LentModel
from farm.building.job.desk import Alone, Desk, Samples
from farm.model.access import Readers
from farm.model.hub import HubFile
from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.output.folder import Receipt
from farm.output.renaming import sync
from farm.output.store import upload
from farm.stores.address import Address, StoreError
from farm.verifying.arrays import unpacked_arrays
from farm_runtime.errors import FarmError, UsageError

_SECONDS_TO_FIRST_LOOK_UP = 0.1


class _Borrowed:
    """The driver's files, each at a path that is good on this machine."""

    def __init__(self, caller: Caller, scratch: Path) -> None:
        self._caller, self._scratch, self._numbers = caller, scratch, itertools.count()
        self.stamps: dict[Path, Stamp] = {}
        self._paths: dict[Stamp, Path] = {}
        self._data: dict[tuple[bool, str], Path] = {}

    def path_of(self, stamp: Stamp, origin: Stamp | None = None) -> Path:
        if stamp not in self._paths:
            self._paths[stamp] = path = Path(stamp.path) if _is_here(stamp) else self._copy(stamp)
            self.stamps[path] = origin or stamp
        return self._paths[stamp]

    def data_file(self, is_reference: bool, location: str) -> Path:
        if (place := (is_reference, location)) not in self._data:
            self._data[place] = self.path_of(
                *map(Stamp.unpack, self._caller.ask_from_thread("lend_data", *place))
            )
        return self._data[place]

    def _copy(self, stamp: Stamp) -> Path:
        path = self._scratch / str(next(self._numbers)) / Path(stamp.path).name
        path.parent.mkdir()
        with path.open("wb") as file:
            while file.tell() < stamp.size:
                if not file.write(self._caller.ask_from_thread("get", stamp.path, file.tell())):
                    raise FarmError(f"{stamp.path} was cut short during the build")
        return path


def _is_here(stamp: Stamp) -> bool:
    """No copy has the same inode and the same change time to the nanosecond, and no program can give it them."""
    with contextlib.suppress(OSError):
        is_same = Stamp.of(Path(stamp.path)) == stamp.model_copy(update={"content": None})
        return is_same and os.access(stamp.path, os.R_OK)
    return False


def _is_reached(url: str) -> bool:
    with contextlib.suppress(StoreError):
        return Address(url).metadata() is not None
    return False


@dataclass(frozen=True, kw_only=True)
class _LentSource(Source):
    lent: LentModel
    is_reference: bool
    borrowed: _Borrowed = field(compare=False)

    @property
    def lasting_name(self) -> str:
        return self.lent.lasting_name

    def stamp(self, path: Path) -> Stamp:
        return self.borrowed.stamps[path]

    def data_file(self, location: str) -> Path:
        return self.borrowed.data_file(self.is_reference, location)


class WorkerDesk(Desk):
    is_drivers = False

    def __init__(self, caller: Caller, commission: Commission, scratch: Path) -> None:
        self._caller, self._commission, self._scratch = caller, commission, scratch
        self._borrowed = _Borrowed(caller, scratch)
        self._folder = self._own_folder = scratch / "bundle"
        self._urls: list[str] = []
        """Of an upload: its address, and its proof."""

    @cached_property
    def source(self) -> Source:
        return self._model(self._commission.order.job.model, self._commission.model, is_reference=False)

    @cached_property
    def reference(self) -> Source | None:
        name = self._commission.order.job.expect.reference
        return self._model(name, None, is_reference=True) if name else None

    @cached_property
    def samples(self) -> Samples:
        def sample(number: int, given: Stamp | str | bytes) -> Path | str | Mapping[str, Any]:
            if isinstance(given, str):
                return (
                    given if is_reached else unpacked_arrays(self._caller.ask_from_thread("sample", number))
                )
            return self._borrowed.path_of(given) if isinstance(given, Stamp) else unpacked_arrays(given)

        is_reached = all(_is_reached(each) for each in self._commission.samples if isinstance(each, str))
        return tuple(itertools.starmap(sample, enumerate(self._commission.samples)))

    def earlier_bundle(self, receipt: Receipt) -> Path | None:
        return Path(receipt.files[0].path).parent if all(map(_is_here, receipt.files)) else None

    async def stage(self, readers: Readers) -> Path:
        """The driver's stage has a new and random name, so a folder of that name is the very same."""
        name, *self._urls = await self._caller.ask(
            "stage", astuple(readers), within=_SECONDS_TO_FIRST_LOOK_UP
        )
        with contextlib.suppress(OSError):
            if (
                not self._urls
                and (theirs := Path(name)).stat().st_uid == os.geteuid()
                and os.access(theirs, os.W_OK)
            ):
                self._folder = theirs
        self._own_folder.mkdir()
        return self._folder

    def deliver(self) -> None:
        if self._urls and _is_reached(self._urls[1]):
            with contextlib.suppress(StoreError):  # Its keys may be for reading only.
                self._caller.ask_from_thread("uploaded", upload(self._folder, Address(self._urls[0])))
                return
        for path in self._folder.iterdir():
            if self._folder != self._own_folder:
                sync(path)
                continue
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    self._caller.ask_from_thread("put", path.name, chunk)

    def alone(self) -> Alone:
        """The step that times asks for the whole node."""
        return contextlib.nullcontext()

    def with_drivers_paths(self, message: str) -> str:
        for path, stamp in self._borrowed.stamps.items():
            message = message.replace(str(path), stamp.path)
        return message

    def _model(self, name: str, lent: LentModel | None, *, is_reference: bool) -> Source:
        if self._commission.may_fetch and Source.is_fetched(name):
            with contextlib.suppress(
                UsageError
            ):  # The driver may have the route, or the token, that this lacks.
                return Source.find(name)
        lent = lent or LentModel.unpack(self._caller.ask_from_thread("lend", is_reference))
        if lent.folder and _is_here(lent.folder) and _is_here(lent.file):
            return Source(
                lent.name,
                Path(lent.file.path),
                is_made=lent.lasting_name != lent.name,
                readers=lent.readers,
                files=lent.files,
            )
        return _LentSource(
            lent.name,
            self._borrowed.path_of(lent.file, lent.origin),
            HubFile.parse(lent.lasting_name) if lent.is_on_hub else None,
            readers=lent.readers,
            files=lent.files,
            lent=lent,
            is_reference=is_reference,
            borrowed=self._borrowed,
        )
