"""Small answers about this machine, kept between builds. With nowhere to keep them, they are worked out again."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from farm_runtime.errors import UsageError
from farm_runtime.records import Record
from workers.host.user_cache import user_cache_folder

R = TypeVar("R", bound=Record)


def remembered(folder: str, question: object, kind: type[R], answer: Callable[[], R]) -> R:
    """The `repr` of `question` must hold all that the answer depends on."""

    def memo() -> Path:
        return user_cache_folder() / folder / f"{hashlib.sha256(repr(question).encode()).hexdigest()}.json"

    with contextlib.suppress(OSError, UsageError, ValueError):
        return kind.model_validate_json(memo().read_bytes())
    record = answer()
    # A torn file is no JSON and is asked for again, so writing needs no lock.
    with contextlib.suppress(OSError, UsageError):
        memo().parent.mkdir(parents=True, exist_ok=True)
        memo().write_text(record.model_dump_json())
    return record
