"""Where a job's reproducers and IR dumps lie."""

import hashlib
import os
from pathlib import Path

from farm.output import first_release
from farm.output.file_set import FileSet
from farm.output.folder import OutputFolder

REPRODUCERS = "reproducers"


def reproducers_of(output: OutputFolder, job: str) -> FileSet:
    root = output.path / REPRODUCERS / job
    return FileSet(root, output.note(job, "reproducers"), first_release.wrote_reproducer)


def dumps_of(output: OutputFolder, job: str, dump_ir_dir: str | None) -> FileSet:
    root = Path(dump_ir_dir or output.path / "ir") / job
    # Each folder of dumps has a listing of its own.
    folder = hashlib.sha256(os.fsencode(dump_ir_dir or "")).hexdigest()[:16]
    return FileSet(root, output.note(job, f"dumps-{folder}"), first_release.wrote_dump)
