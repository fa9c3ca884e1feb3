"""How often Python looks for garbage in a process that makes jobs."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_PER_COLLECTION = 200_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Graphs and plans are many objects that stay alive for a while, and by default each is scanned over and over."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_PER_COLLECTION), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
