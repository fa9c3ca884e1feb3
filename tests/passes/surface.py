"""Lists all that `passes` promises. `python -m tests.passes.surface` pins it in surface.txt."""

import dataclasses
import functools
import importlib
import inspect
from pathlib import Path

PINNED = Path(__file__).with_name("surface.txt")
_PACKAGES = ("shapes", "folding", "clustering", "shards", "analyses")
_OPERATORS = {
    f"__{side}{name}__"
    for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "str", "bool", "iter", "len", "getitem")
    for side in ("", "r")
}


def surface():
    for package in _PACKAGES:
        module = importlib.import_module(f"passes.{package}")
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    runner = importlib.import_module("passes.runner").PassRunner
    yield from _described("passes.runner.PassRunner", runner)
    yield from _members("passes.runner.PassRunner().timer", type(runner().timer))
    for name, made in (("PassRunner()", runner()), ("PassRunner().timer", runner().timer)):
        yield from (f"passes.runner.{name}.{field}" for field in vars(made) if not field.startswith("_"))


def signature(name, function):
    yield f"{name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {place}"
        if dataclasses.is_dataclass(parameter.default):  # Its own fields are listed, and may grow.
            yield f"{name}() {kind}: {parameter.name}={type(parameter.default).__name__}(...)"
        else:
            yield f"{name}() {kind}: {parameter.replace(annotation=parameter.empty)}"


def _described(name, value):
    if not inspect.isclass(value):
        yield from signature(name, value) if callable(value) else [name]
    elif issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
    else:
        yield from signature(name, value)
        yield from _members(name, value)


def _members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if field.name[0] != "_")
    fields = getattr(kind, "__dataclass_fields__", ())
    inherited = {
        key: value
        for base in reversed(kind.__mro__)
        if base.__module__.startswith("passes")
        for key, value in vars(base).items()
    }
    for member, value in inherited.items():
        if member in _OPERATORS or isinstance(value, property | functools.cached_property):
            if member in _OPERATORS or member[0] != "_":
                yield f"{name}.{member}"
        elif member[0] != "_" and member not in fields:
            found = getattr(kind, member)
            yield from signature(f"{name}.{member}", found) if callable(found) else [f"{name}.{member}"]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
