"""`onnx_ir` imports SymPy for arithmetic that the farm never asks of it. That is a tenth of a short build."""

import importlib
import sys
from types import ModuleType
from typing import Any

_TABULATED = ("Max", "Min", "Mod", "floor", "sqrt")
"""All that `onnx_ir` takes from SymPy while it is imported, to call later."""


class _StandIn(ModuleType):
    is_importing = True

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # `inspect` asks every module.
            raise AttributeError(name)
        if self.is_importing and name in _TABULATED:
            return lambda *arguments, **keywords: self._real(name)(*arguments, **keywords)
        return self._real(name)

    def withdraw(self) -> None:
        self.is_importing = False
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]

    def _real(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module("sympy"), name)


def import_with_late_sympy(module: str) -> None:
    """SymPy is imported when something first uses it, if ever."""
    stand_in = _StandIn("sympy")
    sys.modules.setdefault("sympy", stand_in)
    try:
        importlib.import_module(module)
    finally:
        stand_in.withdraw()
