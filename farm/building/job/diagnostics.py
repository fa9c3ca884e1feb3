"""Writes the files that a build leaves for people to debug with: reproducers and IR dumps."""

import re
from collections.abc import Sequence

from farm.building.variants.job_variants import PlannedVariant
from farm.manifest import Job
from farm.output.debug_files import dumps_of, reproducers_of
from farm.output.folder import OutputFolder


def write_diagnostics(output: OutputFolder, job: Job, variants: Sequence[PlannedVariant]) -> list[str]:
    """Returns the warnings to give."""
    kept = reproducers_of(output, job.name).replace(_reproducers(variants))
    if job.options.dump_pass_ir:
        kept += dumps_of(output, job.name, job.options.dump_ir_dir).replace(_dumps(variants))
    if not kept:
        return []
    more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
    return [f"did not write {kept[0]}{more}: a file that is not as a build left it is in the way"]


def _reproducers(variants: Sequence[PlannedVariant]) -> dict[str, bytes]:
    return {
        "/".join(map(_file_name, name.split("/"))): content
        for each in variants
        for name, content in each.plan.reproducers.items()
    }


def _dumps(variants: Sequence[PlannedVariant]) -> dict[str, bytes]:
    return {
        "/".join(
            map(_file_name, (f"{number}-{variant.target.name}", maker, f"{turn:02}-{name}"))
        ): text.encode()
        for number, variant in enumerate(variants)
        for maker, dumps in variant.plan.dumps.items()
        for turn, (name, text) in enumerate(dumps)
    }


def _file_name(text: str) -> str:
    """These names come from workers and from the cache, so they are not trusted to stay in their folder."""
    return re.sub(r"^\.|[^\w.-]+", "_", text) or "_"
