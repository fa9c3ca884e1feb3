"""compile-farm: compiles each distinct part of an ONNX model once, on Ray, and caches it by content.

The names below are the whole public Python API; docs/python.md describes them.
"""

from farm.api import build, export, load, plan, verify
from farm.errors import FarmError, InputError, UsageError
from workers.version import __version__

__all__ = [
    "FarmError",
    "InputError",
    "UsageError",
    "__version__",
    "build",
    "export",
    "load",
    "plan",
    "verify",
]
