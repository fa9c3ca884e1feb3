"""Where a job gets its files and leaves its bundle."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from farm.manifest import Job
from farm.model.access import Readers
from farm.model.source import Source
from farm.output.folder import KEPT_MODELS, Receipt
from farm.output.staging import Stage
from farm.output.store import Output, OutputStore, Upload
from farm_runtime.errors import UsageError

Samples = tuple[Path | str | Mapping[str, Any], ...]
Alone = contextlib.AbstractAsyncContextManager[None]


class Desk(ABC):
    """Its properties and plain methods may wait for a download, so they are for threads."""

    is_drivers: bool

    @property
    @abstractmethod
    def source(self) -> Source: ...

    @property
    @abstractmethod
    def reference(self) -> Source | None: ...

    @property
    @abstractmethod
    def samples(self) -> Samples: ...

    @abstractmethod
    def earlier_bundle(self, receipt: Receipt) -> Path | None:
        """None if it cannot be read from here."""

    @abstractmethod
    async def stage(self, readers: Readers) -> Path:
        """An empty folder for the bundle's files."""

    @abstractmethod
    def deliver(self) -> None:
        """Brings those files to where the driver can put them in place with a rename."""

    @abstractmethod
    def alone(self) -> Alone:
        """Around the steps that time the bundle."""


class DriverDesk(Desk):
    is_drivers = True

    def __init__(
        self, job: Job, output: Output, held: contextlib.ExitStack, alone: Callable[[], Alone]
    ) -> None:
        """What it makes lasts as long as `held`."""
        self._job, self._output, self._held, self._alone = job, output, held, alone
        self._staging = contextlib.ExitStack()
        self.staged: Stage | Upload | None = None

    @cached_property
    def source(self) -> Source:
        """A model with no ONNX file gets one in the output folder. One that an earlier build made may go."""
        job = self._job
        model = job.in_memory or Source.locate(job.model, trust_code=job.options.trust_code)
        if isinstance(model, Source):
            self._held.callback(model.discard)
        if isinstance(self._output, OutputStore):
            if isinstance(model, Source):
                return model
            raise UsageError(
                f"{model.name} is no ONNX file, and {self._output.path} cannot keep the one that a build would make"
                " for `farm verify`; save it as one first, or build into a folder"
            )
        if isinstance(model, Source) and not self._output.note(job.name, KEPT_MODELS).exists():
            return model
        from farm.output.kept_models import KeptModels

        kept = KeptModels(self._output, job.name)
        self._held.callback(kept.prune)
        if isinstance(model, Source):
            return model
        return Source(model.name, kept.keep(model, self._held), is_made=True, readers=model.readers)

    @cached_property
    def reference(self) -> Source | None:
        if not (name := self._job.expect.reference):
            return None
        source = Source.find(name, trust_code=self._job.options.trust_code)
        self._held.callback(source.discard)
        return source

    @property
    def samples(self) -> Samples:
        return self._job.inputs

    def earlier_bundle(self, receipt: Receipt) -> Path | None:
        return None if isinstance(self._output, OutputStore) else self._output.path / self._job.name

    async def stage(self, readers: Readers) -> Path:
        """A new one each time, since a worker that was given up may still write to the last."""
        self._staging.close()
        self._staging = self._held.enter_context(contextlib.ExitStack())
        staging: contextlib.AbstractContextManager[Stage | Upload] = self._output.staging(
            self._job.name, readers
        )
        self.staged = self._staging.enter_context(staging)
        return self.staged.folder

    def deliver(self) -> None:
        pass

    def alone(self) -> Alone:
        return self._alone()
