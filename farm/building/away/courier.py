"""Stays on the driver while a job runs on a worker, lends it its files, and takes in its bundle."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.building.away.commission import CHUNK_BYTES, LentModel, UnfitWorkerError
from farm.building.job.desk import DriverDesk
from farm.compiling.ledger import Ledger
from farm.manifest import Job
from farm.model.access import Readers
from farm.model.source import Source
from farm.model.stamp import Stamp
from farm.output.staging import BUNDLE
from farm.output.store import Upload


class Courier:
    """Each method that starts with `on_` answers the calls with that verb, which the escort hands on."""

    def __init__(self, job: Job, desk: DriverDesk, ledger: Ledger) -> None:
        self._job, self._desk, self._ledger = job, desk, ledger
        self._lent: set[str] = set()

    async def on_lend(self, is_reference: bool) -> bytes:
        return (await asyncio.to_thread(self._lend_model, is_reference)).pack()

    async def on_lend_data(self, is_reference: bool, location: str) -> list[bytes]:
        def lend() -> tuple[Stamp, Stamp]:
            source = self._model(is_reference)
            return self._lend_file(source, source.data_file(location))

        return [stamp.pack() for stamp in await asyncio.to_thread(lend)]

    async def on_sample(self, number: int) -> bytes:
        from farm.verifying.arrays import packed_arrays, read_arrays

        packed = await asyncio.to_thread(lambda: packed_arrays(read_arrays(str(self._job.inputs[number]))))
        self._ledger.relayed_bytes += len(packed)
        return packed

    async def on_get(self, path: str, offset: int) -> bytes:
        def read() -> bytes:
            with Path(path).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), CHUNK_BYTES, offset)

        if path not in self._lent:
            raise UnfitWorkerError(f"it asked for {path}, which is not the job's")
        self._ledger.relayed_bytes += len(chunk := await asyncio.to_thread(read))
        return chunk

    async def on_stage(self, readers: tuple[int, int]) -> list[str]:
        """Its folder. For an upload, also its address and its proof."""
        folder, staged = await self._desk.stage(Readers(*readers)), self._desk.staged
        return list(
            map(str, (folder, staged.address, staged.proof) if isinstance(staged, Upload) else [folder])
        )

    async def on_uploaded(self, sizes: dict[str, int]) -> None:
        assert isinstance(self._desk.staged, Upload)
        self._desk.staged.sizes = sizes

    async def on_put(self, name: str, chunk: bytes) -> None:
        def append(folder: Path) -> None:
            with (folder / name).open("ab") as file:
                file.write(chunk)

        if not (self._desk.staged and BUNDLE.has_name(name)):
            raise UnfitWorkerError(f"it sent {name}, which is no file of a bundle")
        self._ledger.relayed_bytes += len(chunk)
        await asyncio.to_thread(append, self._desk.staged.folder)

    def offered(self, *, may_fetch: bool) -> dict[str, Any]:
        """The fields of a `Commission` that say where the job's files are."""
        is_fetched = may_fetch and Source.is_fetched(self._job.model)
        samples = tuple(map(self._lend_sample, self._job.inputs))
        return {
            "samples": samples,
            "model": None if is_fetched else self._lend_model(False),
            "may_fetch": may_fetch,
        }

    def _lend_sample(self, sample: Path | str | Mapping[str, object]) -> Stamp | str | bytes:
        if isinstance(sample, str):
            return sample
        if isinstance(sample, Path):
            return self._lend(sample)
        from farm.verifying.arrays import packed_arrays

        return packed_arrays(sample)

    def _model(self, is_reference: bool) -> Source:
        source = self._desk.reference if is_reference else self._desk.source
        assert source is not None
        return source

    def _lend_model(self, is_reference: bool) -> LentModel:
        source = self._model(is_reference)
        file, origin = self._lend_file(source, source.path)
        return LentModel(
            name=source.name,
            lasting_name=source.lasting_name,
            is_on_hub=source.on_hub is not None,
            readers=source.readers,
            file=file,
            origin=origin,
            folder=None if source.on_hub or source.download else Stamp.of(source.path.resolve().parent),
            files=source.files,
        )

    def _lend_file(self, source: Source, path: Path) -> tuple[Stamp, Stamp]:
        """Its stamp, and its origin's."""
        stamp = self._lend(path)
        return stamp, source.stamp(path) if source.download else stamp

    def _lend(self, path: Path) -> Stamp:
        stamp = Stamp.of_model(path)
        self._lent.add(stamp.path)
        return stamp
