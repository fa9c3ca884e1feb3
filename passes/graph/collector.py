"""Keeps Python's cycle collector out of a pass."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For passes that make many small lists and no garbage cycles: each full collection would walk the
    whole model for nothing, which takes about a third of the time on a large graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
