"""The files that a build leaves for people to debug with: reproducers and IR dumps."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from farm.building.job_variants import LinkableVariant
from farm.manifest import Job
from farm.output.file_set import FileSet
from farm.output.folder import OutputFolder
from farm.output.ownership import starts_like

REPRODUCERS = "reproducers"

_REPRODUCER_FILE = re.compile(
    r"([^/]+-[0-9a-f]{12}[^/]*)/"
    r"(shard\.(onnx|mlir)|reproduce\.sh|run\.flags|weights\.irpa|(input|expected_output)\d+\.npy)"
)
_DUMP_FILE = re.compile(r"\d+-[^/]+/(driver|shard-[0-9a-f]{12}[^/]*)/\d\d+-\w+\.(txt|mlir)")
_is_script = starts_like(re.escape(b'#!/bin/sh\nset -e\ncd "$(dirname "$0")"\n'))
_is_dump = starts_like(rb"<\s+ir_version=|module\b|#\w+ = ")


def write_diagnostics(output: OutputFolder, job: Job, variants: Sequence[LinkableVariant]) -> list[str]:
    """Returns the warnings to give."""
    kept = reproducers_of(output, job.name).replace(_reproducers(variants))
    if job.options.dump_pass_ir:
        kept += dumps_of(output, job.name, job.options.dump_ir_dir).replace(_dumps(variants))
    if not kept:
        return []
    more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
    return [f"did not write {kept[0]}{more}: a file that is not as a build left it is in the way"]


def reproducers_of(output: OutputFolder, job: str) -> FileSet:
    root = output.path / REPRODUCERS / job

    def looks_own(name: str) -> bool:
        found = _REPRODUCER_FILE.fullmatch(name)
        return found is not None and _is_script(root / found[1] / "reproduce.sh")

    return FileSet(root, output.note(job, "reproducers"), looks_own)


def dumps_of(output: OutputFolder, job: str, dump_ir_dir: str | None) -> FileSet:
    root = Path(dump_ir_dir or output.path / "ir") / job

    def looks_own(name: str) -> bool:
        return _DUMP_FILE.fullmatch(name) is not None and _is_dump(root / name)

    # Each folder of dumps has a listing of its own.
    folder = hashlib.sha256(os.fsencode(dump_ir_dir or "")).hexdigest()[:16]
    return FileSet(root, output.note(job, f"dumps-{folder}"), looks_own)


def _reproducers(variants: Sequence[LinkableVariant]) -> dict[str, bytes]:
    return {
        "/".join(map(_file_name, name.split("/"))): content
        for each in variants
        for name, content in each.planned.reproducers.items()
    }


def _dumps(variants: Sequence[LinkableVariant]) -> dict[str, bytes]:
    return {
        "/".join(
            map(_file_name, (f"{number}-{variant.target.name}", maker, f"{turn:02}-{name}"))
        ): text.encode()
        for number, variant in enumerate(variants)
        for maker, dumps in variant.planned.dumps.items()
        for turn, (name, text) in enumerate(dumps)
    }


def _file_name(text: str) -> str:
    """These names come from workers and from the cache, so they are not trusted to stay in their folder."""
    return re.sub(r"^\.|[^\w.-]+", "_", text) or "_"
