"""compile-farm: compiles each distinct part of an ONNX model once, on Ray, and caches it by content.

The names in `__all__` are the whole public Python API; docs/reference/python.md describes them.
"""

import importlib
from typing import TYPE_CHECKING

from farm.api import build, export, load, plan, verify
from farm_runtime.errors import FarmError, InputError, UsageError
from workers.version import __version__

__all__ = [
    "FarmError",
    "InferenceSession",
    "InputError",
    "Report",
    "Session",
    "UsageError",
    "Verification",
    "__version__",
    "build",
    "events",
    "export",
    "load",
    "plan",
    "verify",
]

_HOMES = {
    "InferenceSession": "farm_runtime.serving.drop_in",
    "Report": "farm.reporting.report",
    "Session": "farm_runtime.serving.session",
    "Verification": "farm.verifying.verify",
}

if TYPE_CHECKING:
    from farm import events
    from farm.reporting.report import Report
    from farm.verifying.verify import Verification
    from farm_runtime.serving.drop_in import InferenceSession
    from farm_runtime.serving.session import Session
else:

    def __getattr__(name: str) -> object:
        """The types are imported on first use, so that `import farm` needs neither pydantic nor numpy."""
        if name == "events":
            return importlib.import_module("farm.events")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'farm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
