"""The lines of one function, in any dialect. The linker uses it too, so it imports nothing that is slow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

Typed = Sequence[tuple[str, str]]
"""Names, each with its type."""


@dataclass
class Written:
    """What has been written of one function."""

    entry: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    known: list[dict[str, str]] = field(default_factory=lambda: [{}])
    """For each region that is open, the names of its pure operations by their text."""
    named: set[str] = field(default_factory=set)
    captured: dict[str, str] = field(default_factory=dict)
    """The types of the values that it uses and does not define, by name."""

    @property
    def text(self) -> str:
        return "\n".join([*self.entry, *self.lines])


class Listing:
    """Its values' names begin with `prefix`, and its operations end with `location`."""

    def __init__(self, prefix: str = "v", location: str = "") -> None:
        self.prefix, self.location = prefix, location
        self._body, self._count = Written(), 0

    @property
    def text(self) -> str:
        return self._body.text

    def name(self) -> str:
        self._count += 1
        name = f"%{self.prefix}_{self._count}"
        self._body.named.add(name)
        return name

    def use(self, name: str, kind: str) -> str:
        """Notes an operand, in case it comes from outside."""
        if name not in self._body.named:
            self._body.captured[name] = kind
        return name

    def verbatim(self, *lines: str) -> None:
        """For what is no operation, such as a label."""
        self._body.lines += lines

    def line(self, operation: str) -> None:
        self._body.lines.append(f"{operation} {self.location}")

    def add(self, operation: str) -> str:
        """Returns the name of its result."""
        self.line(f"{(name := self.name())} = {operation}")
        return name

    def pure(self, operation: str) -> str:
        """Writes nothing that an enclosing region has computed already: IREE takes long over each operation."""
        for known in self._body.known:
            if operation in known:
                return known[operation]
        self._body.known[-1][operation] = name = self.add(operation)
        return name

    def at_entry(self, operation: str) -> str:
        """Adds it before all regions, so that each of them can use it."""
        self._body.entry.append(f"{(name := self.name())} = {operation} {self.location}")
        return name

    def hoisted(self, operation: str) -> str:
        """At the entry, and only once."""
        known = self._body.known[0]
        if operation not in known:
            known[operation] = self.at_entry(operation)
        return known[operation]

    @contextmanager
    def region(self, head: str, tail: str = "", *, is_last: bool = True) -> Iterator[None]:
        """`head` and `tail` stand around its braces. Only an operation's last region ends with the location."""
        self.verbatim(f"{head} {{")
        self._body.known.append({})
        yield
        self._body.known.pop()
        (self.line if is_last else self.verbatim)(f"}} {tail}")

    @contextmanager
    def isolated(self) -> Iterator[Written]:
        """Writes another function's body meanwhile. What it captures must become that function's arguments."""
        outer, self._body = self._body, Written()
        yield self._body
        self._body = outer


def names_of(operands: Typed) -> str:
    return ", ".join(name for name, _ in operands)


def types_of(operands: Typed) -> str:
    return ", ".join(kind for _, kind in operands)


def signature(arguments: Typed) -> str:
    return ", ".join(f"{name}: {kind}" for name, kind in arguments)


def assigned(names: Sequence[str], operation: str) -> str:
    """For an operation with any number of results."""
    return f"{', '.join(names)} = {operation}" if names else operation
