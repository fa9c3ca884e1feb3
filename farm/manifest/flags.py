"""The command line's `--dim`, `--pin`, `--set` and `--expect`."""

import re
from collections.abc import Iterable
from typing import Any, get_args

from farm.manifest.options import Options
from farm.manifest.places import Located, Problems
from farm.manifest.sections import is_list_option


def parse_dim_flags(flags: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """From `NAME=V[,V…]`. A name given twice has the sizes of both."""
    dims: dict[str, tuple[int, ...]] = {}
    problems = Problems()
    for flag in flags:
        name, _, text = (part.strip() for part in flag.rpartition("="))
        sizes = [size.strip() for size in text.split(",")]
        if name and all(re.fullmatch("[0-9]{1,19}", size) for size in sizes):
            dims[name] = (*dims.get(name, ()), *map(int, sizes))
        elif name and sizes[0].lower() in ("true", "false"):
            problems.add(Located(flag, "--dim"), f'"{flag}" gives no size; for an input\'s value, use --pin')
        else:
            problems.add(
                Located(flag, "--dim"), f'"{flag}" should be NAME=SIZE[,SIZE...], as in batch_size=1,8'
            )
    problems.raise_any()
    return dims


def parse_pin_flags(flags: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """From `INPUT=V[,V…]`. A name given twice has the values of both. `read_pins` checks them."""
    pins: dict[str, tuple[str, ...]] = {}
    problems = Problems()
    for flag in flags:
        name, _, text = (part.strip() for part in flag.rpartition("="))
        if name:
            pins[name] = (*pins.get(name, ()), *text.split(","))
        else:
            problems.add(
                Located(flag, "--pin"),
                f'"{flag}" should be INPUT=VALUE[,VALUE...], as in use_cache=true,false',
            )
    problems.raise_any()
    return pins


def parse_set_flags(flags: Iterable[str]) -> dict[str, Any]:
    """From `OPTION=VALUE` or `OPTION.KEY=VALUE`. A list given twice grows. `read_jobs` checks the values."""
    options: dict[str, Any] = {}
    problems = Problems()
    for flag in flags:
        path, equals, text = (part.strip() for part in flag.partition("="))
        name, dot, key = path.partition(".")
        name = name.replace("-", "_")
        if not (name and equals) or (name in options and isinstance(options[name], dict) != bool(dot)):
            problems.add(Located(flag, "--set"), f'"{flag}" should be OPTION=VALUE or OPTION.KEY=VALUE')
            continue
        holder, slot = (options.setdefault(name, {}), key) if dot else (options, name)
        holder[slot] = (
            [*holder.get(slot, ()), *_items(name, text)] if is_list_option(name) else _single(name, text)
        )
    problems.raise_any()
    return options


def parse_expect_flags(flags: Iterable[str]) -> dict[str, Any]:
    """From `KEY=VALUE`. A list given twice grows, and `none` lifts a gate. `read_jobs` checks the values."""
    expect: dict[str, Any] = {}
    problems = Problems()
    for flag in flags:
        name, equals, text = (part.strip() for part in flag.partition("="))
        name = name.replace("-", "_")
        if not (name and equals):
            problems.add(
                Located(flag, "--expect"), f'"{flag}" should be KEY=VALUE, as in max_fallback_nodes=0'
            )
        elif text.lower() in ("none", "null"):
            expect[name] = None
        elif name in ("allowed_fallback_ops", "outputs"):
            expect[name] = [*(expect.get(name) or ()), *_items(name, text)]
        else:
            expect[name] = text
    problems.raise_any()
    return expect


def _items(name: str, text: str) -> list[str]:
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    # A compiler flag may hold commas of its own.
    separator = r"[,\s]+(?=[\"']?--)" if name == "compiler_flags" else ","
    return [item.strip(" \"'") for item in re.split(separator, text) if item.strip()]


def _single(name: str, text: str) -> str | None:
    field = Options.model_fields.get(name)
    may_be_unset = field is not None and type(None) in get_args(field.annotation)
    return None if may_be_unset and text.lower() in ("", "none", "null") else text
