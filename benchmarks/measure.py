"""Times whole processes, and keeps the spread."""

import statistics
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Samples:
    values: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def shown(self, unit: str = "s", scale: float = 1) -> str:
        """The median, then the least and the most."""
        low, median, high = (_rounded(scale * v) for v in (min(self.values), self.median, max(self.values)))
        return f"{median} {unit} ({low}-{high})" if len(self.values) > 1 else f"{median} {unit} (one run)"


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"


def seconds_of(command: Sequence[object]) -> float:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start
