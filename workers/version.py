"""The versions that a driver and its workers must share, and that the cache's keys hold."""

from functools import cache

__version__ = "0.1.0"

LOWERING_VERSION = 1
"""Raise it when the same shard and flags would give other code, or code that links differently."""
CHECKER_VERSION = 1
"""Raise it when the same code could get another verdict."""


@cache
def installed(distribution: str) -> str:
    from importlib import metadata

    return metadata.version(distribution)


def versions() -> dict[str, str]:
    return {
        "compile-farm": f"{__version__} (lowering {LOWERING_VERSION}, checker {CHECKER_VERSION})",
        **{name: installed(name) for name in ("iree-base-compiler", "iree-base-runtime", "onnxruntime")},
    }
