"""Lists all that is promised to users. `python -m tests.farm.cli.surface` pins it in surface.txt."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pydantic
import typer.main

import farm
from farm.cli.commands import app
from farm.manifest.options import Options

PINNED = Path(__file__).with_name("surface.txt")


def commands(command=None, name="farm"):
    """Each command's name and its click object."""
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def records(model, found=None):
    """The model and all those in its fields."""
    found = {} if found is None else found
    if inspect.isclass(model) and issubclass(model, pydantic.BaseModel):
        found[model] = None
        inner = [field.annotation for field in model.model_fields.values()]
    else:
        inner = typing.get_args(model)
    for each in inner:
        records(each, found)
    return list(found)


def surface():
    for name in farm.__all__:
        value = getattr(farm, name)
        if inspect.isfunction(value):
            yield from _signature(f"farm.{name}", value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"farm.{name} is a {' and a '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield f"farm.{name}"
    for name, method in vars(farm.Session).items():
        if not name.startswith("_"):
            yield from _signature(f"Session.{name}", method)
    (argument,) = typing.get_args(typing.get_type_hints(farm.Session.get_inputs)["return"])
    yield from (f"Session.get_inputs()[0].{field.name}" for field in dataclasses.fields(argument))
    for event in typing.get_args(farm.events.Event):
        for field in dataclasses.fields(event):
            yield f"events.{event.__name__}.{field.name}: {_type(field.type)}"
    for model in records(farm.Verification, dict.fromkeys(records(farm.Report))):
        for name, field in model.model_fields.items():
            yield f"{model.__name__}.{name}: {_type(field.annotation)}"
        yield from (
            f"{model.__name__}.{name}" for name, each in vars(model).items() if type(each) is property
        )
    yield from (f"option {name}" for name in Options.model_fields)
    for name, command in commands():
        yield name
        yield from (f"{name} {flag}" for parameter in command.params for flag in parameter.opts)


def _signature(name, function):
    yield f"{name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {place}"
        yield f"{name}() {kind}: {parameter.replace(annotation=parameter.empty)}"


def _type(annotation):
    return re.sub(
        r"\b(?:\w+\.)+(?=\w)", "", annotation.__name__ if inspect.isclass(annotation) else str(annotation)
    )


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
