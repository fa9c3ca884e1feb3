"""Checks one section with pydantic, and words its findings for users."""

import re
from collections.abc import Mapping
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from farm.manifest.options import Options
from farm.manifest.places import Located, Problems
from farm.manifest.sections import Expect, Manifest, Section, Settings
from farm_runtime.errors import did_you_mean

S = TypeVar("S", bound=Section)


def validated(
    kind: type[S], section: Located, problems: Problems, *, skip: frozenset[str] = frozenset()
) -> S:
    """The section without its faulty keys, so that the rest can still be checked."""
    if not isinstance(section.value, Mapping):
        if section.value is not None:
            problems.add(section, f"expected keys such as {', '.join(list(kind.model_fields)[:3])}")
        return kind()
    given = {
        key: value
        for key, value in section.value.items()
        if value is not None or key not in kind.model_fields
    }
    given = {key: value for key, value in given.items() if key not in skip}
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        findings = error.errors(include_url=False)
    for finding in findings:
        problems.add(
            section.at(*(step for step in finding["loc"] if step != "[key]")), _worded(kind, finding)
        )
    faulty = {finding["loc"][0] for finding in findings}
    return kind.model_validate({key: value for key, value in given.items() if key not in faulty})


def _worded(kind: type[Section], finding: ErrorDetails) -> str:
    *around, last = names = [step for step in finding["loc"] if isinstance(step, str)]
    if finding["type"] == "extra_forbidden":
        if around == ["expect"]:
            return f'expect: unknown key "{last}"{did_you_mean(last, Expect.model_fields)}'
        if last in Expect.model_fields and last.startswith(("max_", "min_", "allowed_", "tolerance")):
            return f'"{last}" is a gate; put it under "expect"'
        if around:
            return f'unknown option "{last}"{did_you_mean(last, Options.model_fields)}'
        if last in Options.model_fields:
            return f'"{last}" is an option; put it under "options"'
        if kind is Manifest and last in Settings.model_fields:
            return f'put "{last}" in a job, or under "defaults"'
        return f'unknown key "{last}"{did_you_mean(last, kind.model_fields)}'

    subject = ".".join(name for name in names if name != "[key]").removeprefix("options.")
    given = finding["input"]
    if finding["type"] == "literal_error" and isinstance(given, str):
        choices = re.findall("'([^']*)'", finding.get("ctx", {})["expected"])
        return f'{subject}: unknown name "{given}"{did_you_mean(given, choices)}'
    if names == ["options"] and finding["type"] == "value_error":
        return finding["msg"].replace("Value error,", "compiler_flags")
    if finding["type"] == "too_short":
        return f"{subject} is an empty list"
    if finding["type"] in ("dict_type", "model_type"):
        rule = "should be a mapping, as in {name: value}"
    elif finding["type"].startswith("byte_size"):
        rule = "should be a size such as 512MiB"
    else:
        rule = finding["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
    return f"{subject} {rule}, not {_shown(given)}"


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    return "nothing" if value is None else f'"{str(value)[:80]}"'
