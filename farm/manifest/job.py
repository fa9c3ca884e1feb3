"""A job, with every default applied and every name looked up."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.manifest.limits import MAX_NAME_BYTES
from farm.manifest.options import Options
from farm.manifest.sections import Expect
from farm_runtime.bundle.target import Target
from workers.planning.protocol.given import JobBrief, PinValue

if TYPE_CHECKING:
    from farm.model.unsaved import Unsaved

Pins = Mapping[str, PinValue]
"""By the name of an input: the one value that a variant takes for it."""

_WRITTEN_BY_THE_BUILD = ("report.json", "report.html", "trace.json", "reproducers", "ir")


@dataclass(frozen=True)
class Job:
    name: str
    """Safe as the name of a folder."""
    model: str
    """An absolute path, or a URL. For a model in memory, the name of its kind."""
    bindings: tuple[Mapping[str, int], ...]
    """One for each combination of dims and pins. A dim that is absent stays dynamic."""
    input_shapes: Mapping[str, tuple[int | str, ...]]
    """New dims, as sizes or names, by the name of an input."""
    targets: tuple[Target, ...]
    options: Options
    inputs: tuple[Path | str | Mapping[str, Any], ...]
    """Sample inputs, as .npz files, their URLs, or arrays by name."""
    pins: tuple[Pins, ...] = ({},)
    """One for each of `bindings`."""
    padding: str | None = None
    """The input whose zeros mark padding."""
    expect: Expect = field(default_factory=Expect)
    """Its `reference` is given as `model` is."""
    in_memory: "Unsaved | None" = field(default=None, repr=False)
    place: str = field(default="", compare=False, repr=False)
    places_of_dims: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def brief(self) -> JobBrief:
        return JobBrief.model_validate(self, from_attributes=True)


@dataclass(frozen=True)
class Batch:
    jobs: tuple[Job, ...]
    from_manifest: bool


def folder_identity(name: str) -> str:
    """Equal for two names that are one folder on a file system that ignores letter case."""
    return unicodedata.normalize("NFC", name).casefold()


def why_unfit_for_folder(name: str) -> str | None:
    if not name.strip():
        return "is empty"
    if name != name.strip():
        return "starts or ends with a space"
    if "/" in name or "\\" in name:
        return "holds a slash"
    if name.startswith("."):
        return "starts with a dot"
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        return "holds a character that cannot be printed"
    if len(name.encode()) > MAX_NAME_BYTES:
        return f"is longer than {MAX_NAME_BYTES} bytes"
    if folder_identity(name) in _WRITTEN_BY_THE_BUILD:
        return "is taken by the build's own output"
    return None
