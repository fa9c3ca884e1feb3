"""The ways to stdout and stderr. A name from a model cannot move the cursor or change colours through them."""

import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from pydantic import BaseModel

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7e]+")


def printable(text: str) -> str:
    """As one line, with each control character spelt out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\\n")


def show(lines: Iterable[str]) -> None:
    _write(sys.stdout, "".join(f"{printable(line)}\n" for line in lines))


def show_json(text: str) -> None:
    """In ASCII, with JSON's own escapes, so that it reads back the same in any locale."""
    _write(sys.stdout, _BEYOND_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text) + "\n")


def show_result(result: "BaseModel", as_json: bool, lines: Iterable[str]) -> None:
    if as_json:
        show_json(result.model_dump_json(indent=1))
    else:
        show(lines)


def tell(message: str) -> None:
    """A diagnostic, which may have several lines."""
    _write(sys.stderr, "".join(f"{printable(line)}\n" for line in message.split("\n")))


def silence_libraries() -> None:
    """Keeps the Hub's progress bars, and the libraries' logs and warnings, off stderr."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.disable()
    warnings.simplefilter("ignore")


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.buffer.write(text.encode(stream.encoding, "backslashreplace"))
        stream.flush()
    except BrokenPipeError:
        # The reader has had enough. The command goes on, and its exit status still tells how it went.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
