"""Adds up time by pass name."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class PassTimer:
    """Seconds by pass name, at full precision. Timers from several threads or hosts are merged, not shared."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.merge({name: time.perf_counter() - start})

    def merge(self, seconds: Mapping[str, float]) -> None:
        for name, spent in seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + spent
