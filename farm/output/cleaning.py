"""Removes what builds wrote for jobs that have left their manifest."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.output.debug_files import dumps_of, reproducers_of
from farm.output.folder import KEPT_MODELS, OutputFolder
from farm.output.kept_models import KeptModels
from farm.output.ownership import bundle_files
from farm_runtime.bundle.format import read_index
from farm_runtime.errors import UsageError


@dataclass(frozen=True)
class Cleaned:
    """A job's bundle, reproducers or dumps."""

    folder: Path
    files: int
    bytes: int
    stays: bool
    """The folder also holds what no build wrote."""


def clean(path: Path, jobs: Collection[str], *, dry_run: bool) -> Iterator[Cleaned]:
    """A link to a bundle is given with no files, and is left alone: the bundle may be in use where it lies."""
    output = OutputFolder(path)
    try:
        names = {*os.listdir(path), *output.noted_jobs()}  # noqa: PTH208
    except OSError as error:
        raise UsageError(f"cannot read the output folder {path}: {error.strerror}") from None
    # A job's folder may be a link to another's, or differ from it only in a letter case that is ignored here.
    in_use = {_identity(path / job) for job in jobs} - {None}
    for name in sorted(names - {*jobs}):
        if not name.startswith(".") and _identity(path / name) not in in_use:
            yield from _clean_job(output, name, dry_run=dry_run)


def _clean_job(output: OutputFolder, job: str, *, dry_run: bool) -> Iterator[Cleaned]:
    place = output.path / job
    own = [place / name for name in _bundle_of(job, output)]
    if own and place.is_symlink():
        yield Cleaned(place, 0, 0, stays=True)
        return
    sets = [reproducers_of(output, job), dumps_of(output, job, None)]
    found = {place: own, **{each.root: each.own_files() for each in sets}}
    cleaned = [_measured(folder, files) for folder, files in found.items() if files]
    is_noted = any(os.path.lexists(output.note(job, subject)) for subject in ("receipt", KEPT_MODELS))
    if not dry_run and (cleaned or is_noted):
        if own:
            output.remove_bundle(job)
        if not os.path.lexists(place) or own:
            output.forget(job)
            KeptModels(output, job).prune()
        for each in sets:
            each.clear()
    yield from cleaned


def _bundle_of(job: str, output: OutputFolder) -> set[str]:
    """The names of its files. A bundle under another name than its job's is a user's copy."""
    place = output.path / job
    with contextlib.suppress(OSError):
        if place.is_dir() and (files := bundle_files(place)):
            try:
                is_the_jobs = read_index(place).name == job
            except UsageError:
                is_the_jobs = output.note(job, "receipt").exists()
            return files if is_the_jobs else set()
    return set()


def _measured(folder: Path, files: Collection[Path]) -> Cleaned:
    own = {path for file in files for path in (file, *file.parents)}
    stays = not own.issuperset(folder.rglob("*"))
    return Cleaned(folder, len(files), sum(file.lstat().st_size for file in files), stays)


def _identity(folder: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := folder.stat()).st_dev, status.st_ino
    return None
