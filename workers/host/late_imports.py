"""Puts off libraries that others import for work that the farm never asks of them.

Each function plants a stand-in in `sys.modules` or changes the environment, so it is only for the farm's own
processes: the command, the relay and the workers.
"""

import importlib
import os
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

_ASKED_OF_EVERY_MODULE = ("__file__", "__warningregistry__")


class _StandIn(ModuleType):
    def __init__(self, name: str, importer: str, tabulated: Collection[str]) -> None:
        super().__init__(name)
        self._importer, self._tabulated = f"{importer}.", tabulated

    def __getattr__(self, name: str) -> Any:
        if name in _ASKED_OF_EVERY_MODULE:
            raise AttributeError(name)
        asker = sys._getframe(1)
        is_importer = asker.f_globals.get("__name__", "").startswith(self._importer)
        if name in self._tabulated and is_importer and asker.f_code.co_name == "<module>":
            return lambda *arguments, **keywords: self._real(name)(*arguments, **keywords)
        return self._real(name)

    def _real(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def put_off(module: str, importer: str, tabulated: Collection[str] = ()) -> None:
    """`module` will be imported when something first uses it, if ever.

    `tabulated` are the functions that the package `importer` takes from it while it is imported, to call later.
    """
    sys.modules.setdefault(module, _StandIn(module, importer, tabulated))


def import_less() -> None:
    """SymPy alone is a tenth of a short build. To find its plug-ins, pydantic reads every package's metadata."""
    put_off("sympy", "onnx_ir", ("Max", "Min", "Mod", "floor", "sqrt"))
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
