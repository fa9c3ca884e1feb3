"""The changes between two builds, as lines for a terminal or as Markdown for a CI summary."""

import re
from collections import Counter
from collections.abc import Iterator

from farm.cli.streams import printable
from farm.reporting.diff import Diff
from farm.reporting.text import counted

_MOST_ROWS = 300
_LONGEST_CELL = 600
"""Together they keep a summary within the megabyte that CI services take."""
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def plain_diff(diff: Diff) -> Iterator[str]:
    for each in diff.changes:
        place = ", ".join(filter(None, (each.job, each.variant)))
        yield f"{each.verdict:<6}  {place}: {each.subject}: {each.detail}"
    yield _conclusion(diff)


def markdown_diff(diff: Diff) -> Iterator[str]:
    yield f"### {_conclusion(diff).capitalize()}"
    if diff.changes:
        yield from ("", "| Verdict | Job | Variant | Subject | Detail |", "|---|---|---|---|---|")
    for each in diff.changes[:_MOST_ROWS]:
        verdict = "**worse**" if each.verdict == "worse" else each.verdict
        yield f"| {verdict} | {' | '.join(map(_cell, (each.job, each.variant, each.subject, each.detail)))} |"
    if len(diff.changes) > _MOST_ROWS:
        yield from (
            "",
            f"And {len(diff.changes) - _MOST_ROWS:,} more rows, which `farm diff` prints as text.",
        )


def _conclusion(diff: Diff) -> str:
    counts = Counter(change.verdict for change in diff.changes)
    head = f"{counted(counts['worse'], 'thing')} got worse" if diff.is_worse else "nothing got worse"
    return head + (f", and {counts['better']:,} got better" if counts["better"] else "")


def _cell(text: str) -> str:
    """Names and messages come from models, so whatever Markdown would act on is escaped."""
    text = printable(text)
    return _MARKUP.sub(r"\\\g<0>", text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")
