"""`onnx_ir` imports SymPy for arithmetic that the farm never asks of it. That is a tenth of a short build."""

import importlib
import sys
from types import ModuleType
from typing import Any

_TABULATED = ("Max", "Min", "Mod", "floor", "sqrt")
"""All that `onnx_ir` takes from SymPy while it is imported, to call later."""
_ASKED_OF_EVERY_MODULE = ("__file__", "__warningregistry__")


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _ASKED_OF_EVERY_MODULE:
            raise AttributeError(name)
        asker = sys._getframe(1)
        is_import_of_onnx_ir = asker.f_code.co_name == "<module>" and asker.f_globals.get(
            "__name__", ""
        ).startswith("onnx_ir.")
        if name in _TABULATED and is_import_of_onnx_ir:
            return lambda *arguments, **keywords: self._real(name)(*arguments, **keywords)
        return self._real(name)

    def _real(self, name: str) -> Any:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]
        return getattr(importlib.import_module("sympy"), name)


def put_off_sympy() -> None:
    """SymPy will be imported when something first uses it, if ever.

    This plants a stand-in in `sys.modules`, so it is only for the farm's own processes: the command and the workers.
    """
    sys.modules.setdefault("sympy", _StandIn("sympy"))
