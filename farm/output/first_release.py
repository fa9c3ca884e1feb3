"""Takes over the reproducers and dumps of the first release, which kept no listing of what it wrote.

They are known by their names and first bytes. The next build removes or lists them like its own.
"""

import re
from pathlib import Path

from farm.output.ownership import starts_like

_REPRODUCER_FILE = re.compile(
    r"([^/]+-[0-9a-f]{12}[^/]*)/"
    r"(shard\.(onnx|mlir)|reproduce\.sh|run\.flags|weights\.irpa|(input|expected_output)\d+\.npy)"
)
_DUMP_FILE = re.compile(r"\d+-[^/]+/(driver|shard-[0-9a-f]{12}[^/]*)/\d\d+-\w+\.(txt|mlir)")
_is_script = starts_like(re.escape(b'#!/bin/sh\nset -e\ncd "$(dirname "$0")"\n'))
_is_dump = starts_like(rb"<\s+ir_version=|module\b|#\w+ = ")


def wrote_reproducer(root: Path, name: str) -> bool:
    found = _REPRODUCER_FILE.fullmatch(name)
    return found is not None and _is_script(root / found[1] / "reproduce.sh")


def wrote_dump(root: Path, name: str) -> bool:
    return _DUMP_FILE.fullmatch(name) is not None and _is_dump(root / name)
