"""Runs the bundles that compile-farm builds. It needs no compiler, no Ray and no onnxruntime.

The names in `__all__` are the whole public API; docs/reference/python.md describes them.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from farm_runtime.errors import FarmError, InputError, UsageError
from farm_runtime.forks import holding_off_forks

__version__ = "0.1.0"
__all__ = ["FarmError", "InferenceSession", "InputError", "Session", "UsageError", "__version__", "load"]

_HOMES = {"InferenceSession": "farm_runtime.serving.drop_in", "Session": "farm_runtime.serving.session"}


def load(bundle: str | os.PathLike[str], *, target: str | None = None, threads: int | None = None) -> Session:
    """Opens a bundle to be run like an `onnxruntime.InferenceSession`.

    `threads` is the most that a call uses. By default, that is one for each core that this process may use.
    """
    session: Session = _imported("Session")(bundle, target, threads)
    return session


def _imported(name: str) -> Any:
    """The types are imported on first use, so that importing the package needs no other library."""
    with holding_off_forks():
        return getattr(importlib.import_module(_HOMES[name]), name)


if TYPE_CHECKING:
    from farm_runtime.serving.drop_in import InferenceSession
    from farm_runtime.serving.session import Session
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return _imported(name)
        raise AttributeError(f"module 'farm_runtime' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
