"""Where a model's files are: in a folder, in an object store, or on the Hugging Face Hub."""

import os
import posixpath
import re
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from farm.model.access import EVERYONE, Readers
from farm.model.download import Download
from farm.model.hub import CONFIG, HUB, HUB_FORMS, HubFile, cache_holding
from farm.model.stamp import Stamp
from farm.model.storage import Stored
from farm.stores.address import Address, is_url, place_of, plain_path
from farm_runtime.errors import UsageError

if TYPE_CHECKING:
    from farm.model.unsaved import Unsaved

_OF_A_CHECKPOINT = re.compile(r"(\d+_\w+/)?[^/.][^/]*\.(json|txt|model|spm|tiktoken|codes|py|safetensors)")
"""Settings, vocabularies, code and weights. sentence-transformers keeps its modules in numbered folders."""


@dataclass(frozen=True)
class Source:
    name: str
    """As the user gave it."""
    path: Path
    on_hub: HubFile | None = None
    """At one commit, from which the external data comes too."""
    is_made: bool = False
    """The file was written for a model that had none."""
    readers: Readers = EVERYONE
    """Of the file that the user named. Not of its external data, which `onnx.save` always makes private."""
    discard: Callable[[], object] = field(default=lambda: None, compare=False)
    """Removes the file if it is temporary."""
    download: Download | None = field(default=None, compare=False)
    """If it is in an object store."""
    files: tuple[str, ...] = ()
    """Those of a checkpoint, which `data_file` gives. Its `path` is then its config."""

    @classmethod
    def find(cls, name: str, *, trust_code: bool = False) -> "Source":
        """An ONNX file or a checkpoint. A file that had to be converted is temporary."""
        found = cls.locate(name, trust_code=trust_code)
        return found if isinstance(found, Source) else cls.temporary(found)

    @classmethod
    def locate(cls, name: str, *, trust_code: bool = False) -> "Source | Unsaved":
        """A file that `torch.export.save` wrote is still to be converted."""
        if not name.lower().endswith(".pt2"):
            return cls._of_file(name)
        if name.startswith(HUB) and not trust_code:
            raise UsageError(
                f"{name}: a .pt2 file can run code of its own, and this one is from the Hub; if you trust its"
                " author, build it with the option trust_code=true, or download it and give its path"
            )
        source = cls._of_file(name)
        from farm.model.unsaved import exported_program

        if not zipfile.is_zipfile(source.path):
            return source
        return replace(exported_program(name, source.path), holds=source)

    @staticmethod
    def is_fetched(name: str) -> bool:
        """Whether it is an ONNX file or a checkpoint that any machine may download."""
        return is_url(name) and not name.lower().endswith(".pt2")

    @staticmethod
    def lasting_name_of(name: str) -> str:
        """Of a model that `is_fetched`, without fetching it."""
        file = HubFile.parse(name)
        return str(file.at_commit()) if file else name

    @classmethod
    def temporary(cls, model: "Unsaved") -> "Source":
        """Its file lasts until `discard`, or else as long as the result."""
        from farm.model.unsaved import MODEL_FILE

        folder = tempfile.mkdtemp(prefix="farm-")
        discard = partial(shutil.rmtree, folder, ignore_errors=True)
        source = cls(model.name, Path(folder, MODEL_FILE), is_made=True, discard=discard)
        weakref.finalize(source, discard)
        model.save(source.path)
        return source

    @classmethod
    def _of_file(cls, name: str) -> "Source":
        if name.startswith(HUB):
            if (file := HubFile.parse(name)) is None:
                raise UsageError(f'model "{name}" should be a path, {HUB_FORMS}')
            path, on_hub = file.download()
            files = () if file.file else _checkpoint_on_hub(file, on_hub, path.parent)
            return cls(name, path, on_hub, readers=Readers.of(path), files=files)
        if is_url(name) and isinstance(address := place_of(name), Address):
            download = Download(address.parent)
            if (copy := download.file(address.name)) is None:
                raise UsageError(f"{name}: there is no such model file, or no such bucket")
            return cls(name, copy, discard=download.discard, download=download)
        if os.path.isdir(name := plain_path(name)):  # noqa: PTH112
            return cls._of_folder(name)
        if not os.path.isfile(name):  # noqa: PTH113
            raise UsageError(f"{name}: there is no such model file")
        return cls(name, Path(name), readers=Readers.of(Path(name)))

    @classmethod
    def _of_folder(cls, name: str) -> "Source":
        if CONFIG not in (files := _checkpoint_in(folder := Path(name))):
            raise UsageError(
                f"{name}: a folder must be a checkpoint, with a {CONFIG}; else name a model's file"
            )
        guards = (folder, *(folder / file for file in files if file.endswith(".safetensors")))
        readers = min(map(Readers.of, guards), key=lambda each: (each.mode & 0o004, each.mode))
        return cls(name, folder / CONFIG, readers=readers, files=files)

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.files)

    @property
    def lasting_name(self) -> str:
        """Still names this version after its branch has moved on."""
        return str(self.path if self.is_made else self.on_hub or self.name)

    def stamp(self, path: Path) -> Stamp:
        """Of one of its files, for a build."""
        return self.download.stamps[path] if self.download else Stamp.of_model(path)

    def traced(self, offset: int) -> Stored | None:
        """The weight at this offset of its external data, if that lies in a checkpoint instead."""
        return None

    def data_file(self, location: str) -> Path:
        """A file of external data, which must be in the model's folder."""
        relative = posixpath.normpath(location.replace("\\", "/"))
        outside = f'{self.name}: its external data "{location}" is outside the model\'s folder'
        if posixpath.isabs(relative) or relative.split("/")[0] == ".." or "\0" in relative:
            raise UsageError(outside)
        if self.on_hub:
            file = posixpath.join(posixpath.dirname(self.on_hub.file), relative)
            return replace(self.on_hub, file=file).download()[0]
        if self.download:
            if (copy := self.download.file(relative)) is None:
                raise UsageError(
                    f'{self.name}: its external data "{location}" is missing from {self.download.folder}'
                )
            return copy
        path = Path(os.path.realpath(self.path.parent / relative))
        if not (relative in self.files or self._may_read(path)):
            raise UsageError(outside)
        if not path.is_file():
            raise UsageError(
                f'{self.name}: its external data "{location}" is missing from {self.path.parent}'
            )
        return path

    def _may_read(self, data: Path) -> bool:
        """A model that is itself a link may have its data beside its target, or in the same cache of the Hub."""
        folder, target = self.path.parent.resolve(), self.path.resolve()
        if data.is_relative_to(folder) or data.parent == target.parent:
            return True
        cache = cache_holding(data)
        return cache is not None and (folder.is_relative_to(cache) or cache_holding(target) == cache)


def _checkpoint_in(folder: Path) -> tuple[str, ...]:
    paths = (*folder.glob("*"), *folder.glob("[0-9]*/*"))
    return _of_a_checkpoint(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _checkpoint_on_hub(named: HubFile, at_commit: HubFile, snapshot: Path) -> tuple[str, ...]:
    """An earlier download may be a part of it, so that serves only where the user has asked for one."""
    from huggingface_hub import constants

    if not constants.HF_HUB_OFFLINE and (listing := at_commit.listing()):
        return _of_a_checkpoint(listing)
    if constants.HF_HUB_OFFLINE or named == at_commit:
        return _checkpoint_in(snapshot)
    raise UsageError(f"{named}: the Hub does not list its files; try again, or set HF_HUB_OFFLINE=1")


def _of_a_checkpoint(files: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(filter(_OF_A_CHECKPOINT.fullmatch, files)))
