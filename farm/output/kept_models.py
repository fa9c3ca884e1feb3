"""The ONNX files that a build makes of a model that has none, such as one in memory.

They stay in the output folder for as long as a bundle there names them as its source, so that `farm verify` and
`farm bench` find them. Each is named by its content, so a model that has not changed keeps its files and their stamps.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from farm.model.access import Readers
from farm.model.unsaved import FILE_NAMES, MODEL_FILE, Unsaved, digest_of
from farm.output.folder import KEPT_MODELS, OutputFolder
from farm.output.ownership import content_of
from farm_runtime.bundle.format import INDEX
from farm_runtime.errors import FarmError

_SEAL = "digest"
"""A file with the digest of the others. Without it, a damaged copy would go into every later bundle."""
_DIGEST = re.compile("[0-9a-f]{16}")


class KeptModels:
    """A build holds a shared lock on the folder of the model that it uses, which keeps others from pruning it."""

    def __init__(self, output: OutputFolder, job: str) -> None:
        self._output, self._job, self._root = output, job, output.note(job, KEPT_MODELS)

    def keep(self, model: Unsaved, held: contextlib.ExitStack) -> Path:
        """The model's file. It is safe from `prune` until `held` is closed, and then if a bundle names it."""
        known = model.digest()
        if known and _is_sound(folder := self._hold(known, model.readers, held)):
            for file in folder.iterdir():
                model.readers.narrow(file)
            return folder / MODEL_FILE
        with self._output.draft() as draft:
            model.save(draft / MODEL_FILE)
            if known and model.digest() != known:
                raise FarmError(f"{model.name} changed during the build; build again")
            (draft / _SEAL).write_text(content := _digest_in(draft))
            folder = self._hold(known or content, model.readers, held)
            # Twice, since another build may be saving the same model, and the lock should not be held for long.
            if not _is_sound(folder):
                with self._output.locked():
                    for file in [] if _is_sound(folder) else list(draft.iterdir()):
                        model.readers.narrow(file)
                        file.rename(folder / file.name)
        return folder / MODEL_FILE

    def prune(self) -> None:
        with self._output.locked(), contextlib.suppress(FileNotFoundError):
            for folder in list(self._root.iterdir()):
                if _DIGEST.fullmatch(folder.name) and not folder.is_symlink() and not self._is_named(folder):
                    with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        for name in (*FILE_NAMES, _SEAL):
                            (folder / name).unlink(missing_ok=True)
                        folder.rmdir()
            with contextlib.suppress(OSError):
                self._root.rmdir()

    def _hold(self, digest: str, readers: Readers, held: contextlib.ExitStack) -> Path:
        folder = self._root / digest
        with self._output.locked():
            folder.mkdir(parents=True, exist_ok=True)
            readers.narrow(folder)
            held.enter_context(_locked(folder, fcntl.LOCK_SH))
        return folder

    def _is_named(self, folder: Path) -> bool:
        """By the end of its path alone, since the output folder may have moved. The job's own bundle comes first."""
        top = self._output.path
        indexes = itertools.chain([top / self._job / INDEX], top.glob(f"*/{INDEX}"), top.rglob(INDEX))
        return any(_source_in(index).parent.parts[-2:] == folder.parts[-2:] for index in indexes)


def _source_in(index: Path) -> Path:
    """Even a bundle of a later format keeps its source."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return Path(json.loads(content_of(index) or b"")["source"])
    return Path()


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
