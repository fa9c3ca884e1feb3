"""The versions that a driver and its workers must share, and that the cache's keys hold.

The version of a part of the farm is a digest of its source files, so nobody has to remember to raise it.
"""

import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

__version__ = "0.1.0"

SOURCE_SUFFIXES = (".py", ".mlir")


@dataclass(frozen=True)
class Sources:
    """Packages and modules, by their dotted names."""

    within: tuple[str, ...]
    without: tuple[str, ...] = ()

    def holds(self, name: str) -> bool:
        within, without = self._prefixes
        return f"{name}.".startswith(within) and not f"{name}.".startswith(without)

    @cached_property
    def _prefixes(self) -> list[tuple[str, ...]]:
        return [tuple(f"{name}." for name in names) for names in (self.within, self.without)]

    @cached_property
    def digest(self) -> str:
        """Equal for a wheel and a checkout, wherever they lie and whatever their line ends."""
        import hashlib

        whole = hashlib.sha256()
        for package in sorted({name.partition(".")[0] for name in self.within}):
            for name, path in _source_files(package):
                if self.holds(name):
                    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                        content = file.readall().replace(b"\r\n", b"\n")
                    whole.update(b"%s %d\n%s" % (name.encode(), len(content), content))
        return whole.hexdigest()[:16]


CHECKER = Sources(
    (
        "workers.check",
        "workers.tasks.shard_task",
        "workers.tasks.timing",
        "workers.tasks.kernel_timing",
        "workers.profiling",
        "farm_runtime.engines",
    ),
)
"""What decides a verdict, beyond what decides the code."""
PLANNING = Sources(("workers.planning", "workers.tasks.plan_task"))
"""What decides a plan on a worker, beyond what decides its code."""
LOWERING = Sources(
    ("passes", "workers", "farm_runtime"), without=(*CHECKER.within, *PLANNING.within, "farm_runtime.serving")
)
"""What decides a shard's code."""


@cache
def installed(distribution: str) -> str:
    from importlib import metadata

    return metadata.version(distribution)


def versions() -> dict[str, str]:
    libraries = ("iree-base-compiler", "iree-base-runtime", "onnx", "onnx-ir", "onnxruntime")
    parts = f"lowering {LOWERING.digest}, checker {CHECKER.digest}, planning {PLANNING.digest}"
    return {
        "compile-farm": f"{__version__} ({parts})",
        **{name: installed(name) for name in libraries},
    }


@cache
def _source_files(package: str) -> list[tuple[str, str]]:
    """Dotted names, suffix included, with their paths."""

    def walk(folder: str, name: str) -> Iterator[tuple[str, str]]:
        for entry in list(os.scandir(folder)):
            if entry.name.startswith((".", "__pycache__")):
                continue
            if entry.is_dir():
                yield from walk(entry.path, f"{name}.{entry.name}")
            elif entry.name.endswith(SOURCE_SUFFIXES):
                yield f"{name}.{entry.name}", entry.path

    return sorted(walk(importlib.import_module(package).__path__[0], package))
