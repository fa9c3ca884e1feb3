"""The ONNX files that a build makes of a model that has none, such as one in memory.

They stay in the output folder for as long as the job's bundle names them as its source, so that `farm verify` and
`farm bench` find them. Each is named by its content, so a model that has not changed keeps its files and their stamps.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from farm.model.unsaved import FILE_NAMES, MODEL_FILE, Unsaved, digest_of
from farm.output.folder import KEPT_MODELS, OutputFolder
from farm.output.ownership import content_of
from farm_runtime.bundle.format import read_index
from farm_runtime.errors import FarmError, UsageError

_SEAL = "digest"
"""A file with the digest of the others. Without it, a damaged copy would go into every later bundle."""
_DIGEST = re.compile("[0-9a-f]{16}")


class KeptModels:
    """A build holds a shared lock on the folder of the model that it uses, which keeps others from pruning it."""

    def __init__(self, output: OutputFolder, job: str) -> None:
        self._output, self._bundle, self._root = output, output.path / job, output.note(job, KEPT_MODELS)

    def keep(self, model: Unsaved, held: contextlib.ExitStack) -> Path:
        """The model's file. It is safe from `prune` until `held` is closed, and then if the bundle names it."""
        known = model.digest()
        if known and _is_sound(folder := self._hold(known, held)):
            return folder / MODEL_FILE
        with self._output.draft() as draft:
            model.save(draft / MODEL_FILE)
            if known and model.digest() != known:
                raise FarmError(f"{model.name} changed during the build; build again")
            (draft / _SEAL).write_text(content := _digest_in(draft))
            folder = self._hold(known or content, held)
            # Twice, since another build may be saving the same model, and the lock should not be held for long.
            if not _is_sound(folder):
                with self._output.locked():
                    for file in [] if _is_sound(folder) else list(draft.iterdir()):
                        file.rename(folder / file.name)
        return folder / MODEL_FILE

    def prune(self) -> None:
        with self._output.locked(), contextlib.suppress(FileNotFoundError):
            used = self._used()
            for folder in list(self._root.iterdir()):
                if _DIGEST.fullmatch(folder.name) and folder.name != used and not folder.is_symlink():
                    with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        for name in (*FILE_NAMES, _SEAL):
                            (folder / name).unlink(missing_ok=True)
                        folder.rmdir()
            with contextlib.suppress(OSError):
                self._root.rmdir()

    def _hold(self, digest: str, held: contextlib.ExitStack) -> Path:
        folder = self._root / digest
        with self._output.locked():
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(_locked(folder, fcntl.LOCK_SH))
        return folder

    def _used(self) -> str | None:
        """By its folder's name alone, since the output folder may have moved."""
        with contextlib.suppress(UsageError):
            return Path(read_index(self._bundle).source).parent.name
        return None


def _digest_in(folder: Path) -> str:
    return digest_of(folder / name for name in FILE_NAMES if (folder / name).exists())


def _is_sound(folder: Path) -> bool:
    seal = content_of(folder / _SEAL)
    return seal is not None and seal == _digest_in(folder).encode()


@contextlib.contextmanager
def _locked(folder: Path, flags: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, flags)
        yield
    finally:
        os.close(descriptor)
