"""Parses YAML or JSON into dicts, lists and strings that remember their lines.

Scalars stay strings, and each field's type decides what they mean. So `name: 2024`, `name: no` and a quoted
size all mean what their writer meant, which YAML's own guesses would not give.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from farm.manifest.limits import MAX_DEPTH, MAX_VALUES
from farm.manifest.places import LinedDict, LinedList, Located, Problems
from farm_runtime.errors import UsageError

_NULLS = ("", "~", "null", "Null", "NULL")
_SURROGATE_PAIR = re.compile(rb"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})")
_TEXT_OR_COMMENT = re.compile(rb""" "(?:[^"\\\n]|\\.)*+"? | \#.* | (?<![\w:/.~]) (//|/\*) """, re.VERBOSE)


def parse_document(text: bytes, source: str, problems: Problems) -> Located:
    """Duplicate keys go to `problems`. What prevents reading on is raised at once."""
    if source.lower().endswith(".json"):
        if comment := next((found for found in _TEXT_OR_COMMENT.finditer(text) if found[1]), None):
            line = text.count(b"\n", 0, comment.start()) + 1
            raise UsageError(
                f"{source}:{line}: JSON has no comments; remove the one that starts with {comment[1].decode()},"
                " or write the manifest in YAML, where they start with #"
            )
        # The one part of JSON that a YAML parser refuses.
        text = _SURROGATE_PAIR.sub(lambda pair: json.loads(b'"%s"' % pair[0]).encode(), text)
    builder = _TreeBuilder(source, problems)
    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        raise UsageError(_syntax_message(error, text, source)) from error
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise UsageError(f"{source}:{line}: {error.reason}; save the manifest as UTF-8 text") from error
    return builder.root or Located(None, source, 1)


def _syntax_message(error: yaml.MarkedYAMLError, text: bytes, source: str) -> str:
    """Quotes the line with escapes, which shows up a tab or a pasted no-break space."""
    index = error.problem_mark.line if error.problem_mark else 0
    message = f"{source}:{index + 1}: {error.problem}"
    if error.context_mark and error.context_mark.line != index:
        message += f" {error.context} from line {error.context_mark.line + 1}"
    line = b"".join(text.splitlines()[index : index + 1]).decode(errors="replace").strip(" ")
    advice = "; indent with spaces, not tabs" if line.startswith("\t") else ""
    return f"{message}, at {line[:80]!r}{advice}" if line else message


@dataclass
class _Open:
    """A dict or list whose end has not been read yet."""

    value: LinedDict | LinedList
    line: int
    anchor: str | None
    values_before: int
    key: tuple[str, int] | None = None
    merged: list[LinedDict] = field(default_factory=list)


class _TreeBuilder:
    """Works from the parser's events, without recursion, so that limits stop it before any harm."""

    def __init__(self, source: str, problems: Problems) -> None:
        self.root: Located | None = None
        self._source = source
        self._problems = problems
        self._open: list[_Open] = []
        self._anchored: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            text = None if not event.style and event.value in _NULLS else event.value
            if "\0" in event.value:  # No path, flag or name can hold one.
                self._problems.add(Located(text, self._source, line), "this holds a NUL character")
            self._count(1, line)
            self._finish(text, line, event.anchor, size=1)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._open) == MAX_DEPTH:
                raise self._refusal(line, f"nested more than {MAX_DEPTH} deep")
            empty = LinedDict() if isinstance(event, yaml.MappingStartEvent) else LinedList()
            self._open.append(_Open(empty, line, event.anchor, self._values))
            self._count(1, line)
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = self._open.pop()
            _apply_merges(closed)
            self._finish(closed.value, closed.line, closed.anchor, self._values - closed.values_before)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchored:
                raise self._refusal(
                    line, f'no anchor "{event.anchor}" ends before this; quote a text that starts with *'
                )
            value, size = self._anchored[event.anchor]
            self._count(size, line)
            self._finish(value, line, None, size)

    def _count(self, values: int, line: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise self._refusal(line, f"more than {MAX_VALUES:,} values, with aliases expanded")

    def _finish(self, value: Any, line: int, anchor: str | None, size: int) -> None:
        if anchor:
            self._anchored[anchor] = (value, size)
        if not self._open:
            if self.root and value is not None:
                raise self._refusal(line, "a second document; put all the jobs in one list")
            if value is not None:
                self.root = Located(value, self._source, line)
            return
        parent = self._open[-1]
        if isinstance(parent.value, LinedList):
            parent.value.lines[len(parent.value)] = line
            parent.value.append(value)
        elif parent.key is None:
            if not isinstance(value, str):
                raise self._refusal(line, "a key must be a name")
            parent.key = (value, line)
        else:
            (key, key_line), parent.key = parent.key, None
            if key == "<<":
                parent.merged += self._dicts_to_merge(value, key_line)
            elif key in parent.value:
                message = f'duplicate key "{key}", first on line {parent.value.lines[key]}'
                self._problems.add(Located(value, self._source, key_line), message)
            else:
                parent.value[key], parent.value.lines[key] = value, key_line

    def _dicts_to_merge(self, value: Any, line: int) -> list[LinedDict]:
        dicts = value if isinstance(value, list) else [value]
        if not all(isinstance(each, LinedDict) for each in dicts):
            raise self._refusal(line, '"<<" takes a mapping, or a list of mappings')
        return dicts

    def _refusal(self, line: int, message: str) -> UsageError:
        return UsageError(f"{self._source}:{line}: {message}")


def _apply_merges(closed: _Open) -> None:
    """A mapping's own keys win, then those of the earlier merge."""
    if isinstance(closed.value, LinedDict):
        for merged in closed.merged:
            for key, value in merged.items():
                if key not in closed.value:
                    closed.value[key], closed.value.lines[key] = value, merged.lines[key]
