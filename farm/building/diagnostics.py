"""The files that a build leaves for people to debug with: reproducers and IR dumps."""

import re
from collections.abc import Sequence
from pathlib import Path

from farm.building.writer import LinkableVariant
from farm.manifest import Job
from farm.output.folder import OutputFolder

REPRODUCERS = "reproducers"


def write_reproducers(output: OutputFolder, job: Job, variants: Sequence[LinkableVariant]) -> None:
    files = {
        "/".join(map(_file_name, name.split("/"))): content
        for each in variants
        for name, content in each.planned.plan.reproducers.items()
    }
    output.replace_folder(output.path / REPRODUCERS / job.name, files)


def write_dumps(output: OutputFolder, job: Job, variants: Sequence[LinkableVariant]) -> None:
    root = Path(job.options.dump_ir_dir).expanduser() if job.options.dump_ir_dir else output.path / "ir"
    for number, variant in enumerate(variants):
        for maker, dumps in variant.planned.dumps.items():
            folder = root / job.name / _file_name(f"{number}-{variant.target.name}") / _file_name(maker)
            folder.mkdir(parents=True, exist_ok=True)
            for turn, (name, text) in enumerate(dumps):
                (folder / _file_name(f"{turn:02}-{name}")).write_text(text)


def _file_name(text: str) -> str:
    """These names come from workers and from the cache, so they are not trusted to stay in their folder."""
    return re.sub(r"^\.|[^\w.-]+", "_", text) or "_"
