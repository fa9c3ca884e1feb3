"""The first and the last message of a job on a worker, and the errors that cross between the two."""

from types import NoneType

from farm.building.job.failures import first_of
from farm.building.job.order import JobOrder, Made
from farm.checkpoints.exporting import MissingExtraError
from farm.compiling import keys
from farm.model.access import Readers
from farm.model.stamp import Stamp
from farm.stores.address import StoreError
from farm_runtime.bundle.target import Target
from farm_runtime.errors import FarmError, InputError, UsageError
from farm_runtime.records import Record
from workers.messages.results import SetupError, describe_bug

CHUNK_BYTES = 2 << 20
"""Of a file that goes through Ray."""

_KINDS = (SetupError, InputError, UsageError, FarmError)


class UnfitWorkerError(Exception):
    """The job itself may be fine, so the driver takes it back."""


class Trouble(Record):
    kind: int | None
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Trouble":
        error = first_of(error)
        kind = next((number for number, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
        if isinstance(error, StoreError | MissingExtraError):
            return cls(kind=None, message=str(error))
        is_plain = kind is not None or isinstance(error, UnfitWorkerError | OSError)
        return cls(kind=kind, message=str(error) if is_plain else describe_bug(error))

    def error(self) -> Exception:
        return (UnfitWorkerError if self.kind is None else _KINDS[self.kind])(self.message)


class LentModel(Record):
    """A `Source` of the driver's."""

    name: str
    lasting_name: str
    is_on_hub: bool
    readers: Readers
    file: Stamp
    origin: Stamp
    """Of the object that the file is a copy of, or else of the file."""
    folder: Stamp | None
    """That the file and its external data lie in, unless it was downloaded."""
    files: tuple[str, ...]


class Slot(Record):
    name: str
    share: float
    """Of its node's memory."""


class Commission(Record):
    order: JobOrder
    """Its job has no samples."""
    samples: tuple[Stamp | str | bytes, ...]
    """Files of the driver's, URLs, or arrays."""
    model: LentModel | None
    """None if the worker is to try and fetch it."""
    may_fetch: bool
    host: Target
    digest: str
    """Of the job and the code, which must come out the same on the worker."""
    slot: Slot
    wants_all: bool
    """It ran out of memory before, so each of its steps is to have the node to itself."""


def digest_to_match(job_digest: str) -> str:
    return job_digest + keys.digest(repr(keys.measurer()))


class Outcome(Record):
    made: Made = Made()
    trouble: Trouble | None = None
    lacked_memory: bool = False
    links: int = 0


Commission.model_rebuild(_types_namespace={"Unsaved": NoneType})
