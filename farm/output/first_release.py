"""Takes over the reproducers, dumps and exports of the first release, which kept no listing of what it wrote.

They are known by their names and first bytes. The next build or export treats them as its own.
"""

import re
from pathlib import Path

from farm.output.ownership import starts_like

_REPRODUCER_FILE = re.compile(
    r"([^/]+-[0-9a-f]{12}[^/]*)/"
    r"(shard\.(onnx|mlir)|reproduce\.sh|run\.flags|weights\.irpa|(input|expected_output)\d+\.npy)"
)
_DUMP_FILE = re.compile(r"\d+-[^/]+/(driver|shard-[0-9a-f]{12}[^/]*)/\d\d+-\w+\.(txt|mlir)")
_RUN_FLAGS = re.compile(
    r"(# (input|output) .*\n)*--device=[\w-]+\n--module=model\.vmfb\n--parameters=model=weights\.irpa\n"
    r"--function=main\n(--input=@default\d+\.npy\n)*"
)
_is_script = starts_like(re.escape(b'#!/bin/sh\nset -e\ncd "$(dirname "$0")"\n'))
_is_dump = starts_like(rb"<\s+ir_version=|module\b|#\w+ = ")


def wrote_reproducer(root: Path, name: str) -> bool:
    found = _REPRODUCER_FILE.fullmatch(name)
    return found is not None and _is_script(root / found[1] / "reproduce.sh")


def wrote_dump(root: Path, name: str) -> bool:
    return _DUMP_FILE.fullmatch(name) is not None and _is_dump(root / name)


def exported_with(name: str, text: str) -> list[str]:
    """The files of the export whose flag file has this name and text. Empty if it is not that release's."""
    if name != "run.flags" or not _RUN_FLAGS.fullmatch(text):
        return []
    return [name, "model.vmfb", "weights.irpa", *re.findall(r"(?m)^--input=@(.*)", text)]
