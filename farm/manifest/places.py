"""Values that know where they were written, and the problems found in them."""

from dataclasses import dataclass
from typing import Any

from farm_runtime.errors import UsageError

_MAX_SHOWN = 50


class LinedDict(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class LinedList(list[Any]):
    def __init__(self) -> None:
        self.lines: dict[int, int] = {}


@dataclass(frozen=True)
class Located:
    """A value of a manifest, or of a flag, which has a `source` such as "--dim" and no line."""

    value: Any
    source: str
    line: int = 0

    def at(self, *path: str | int) -> "Located":
        """The value further in. Where there is none, the place is that of the nearest one around it."""
        value, line = self.value, self.line
        for step in path:
            if isinstance(value, LinedDict | LinedList) and step in value.lines:
                value, line = value[step], value.lines[step]  # type: ignore[index]
            elif step != 0:  # One value may stand for a list of it.
                value = None
        return Located(value, self.source, line)

    def size(self) -> int:
        """How many values this holds, itself included."""
        size, waiting = 0, [self.value]
        while waiting:
            value = waiting.pop()
            size += 1
            waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return size

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


class Problems:
    """Collects all that is wrong, so that a user can mend it in one go."""

    def __init__(self) -> None:
        self._lines: dict[str, int] = {}

    def add(self, place: Located, message: str) -> None:
        text = f"{place}: {message}" if str(place) else message
        printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
        self._lines[printable] = place.line
        if len(self._lines) > _MAX_SHOWN:
            raise UsageError("\n".join([*self._in_order()[:_MAX_SHOWN], "and more"]))

    def raise_any(self) -> None:
        if self._lines:
            raise UsageError("\n".join(self._in_order()))

    def _in_order(self) -> list[str]:
        return sorted(self._lines, key=self._lines.__getitem__)
