"""Writes the files that a build leaves for people to debug with: reproducers and IR dumps."""

import re
from collections.abc import Mapping, Sequence

from farm.building.variants.job_variants import PlannedVariant
from farm.manifest import Job
from farm.output.debug_files import dumps_of, reproducers_of
from farm.output.store import Output


def write_diagnostics(
    output: Output, job: Job, reproducers: Mapping[str, bytes], dumps: Mapping[str, bytes]
) -> list[str]:
    """Returns the warnings to give."""
    kept = output.replace_files(
        lambda folder: reproducers_of(folder, job.name), _with_safe_names(reproducers)
    )
    if job.options.dump_pass_ir:
        kept += output.replace_files(
            lambda folder: dumps_of(folder, job.name, job.options.dump_ir_dir), _with_safe_names(dumps)
        )
    if not kept:
        return []
    more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
    return [f"did not write {kept[0]}{more}: a file that is not as a build left it is in the way"]


def reproducers_in(variants: Sequence[PlannedVariant]) -> dict[str, bytes]:
    return {name: content for each in variants for name, content in each.plan.reproducers.items()}


def dumps_in(variants: Sequence[PlannedVariant]) -> dict[str, bytes]:
    return {
        "/".join(
            map(_file_name, (f"{number}-{variant.target.name}", maker, f"{turn:02}-{name}"))
        ): text.encode()
        for number, variant in enumerate(variants)
        for maker, dumps in variant.plan.dumps.items()
        for turn, (name, text) in enumerate(dumps)
    }


def _with_safe_names(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {"/".join(map(_file_name, name.split("/"))): content for name, content in files.items()}


def _file_name(text: str) -> str:
    """These names come from workers and from the cache, so they are not trusted to stay in their folder."""
    return re.sub(r"^\.|[^\w.-]+", "_", text) or "_"
