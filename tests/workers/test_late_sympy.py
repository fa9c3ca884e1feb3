import subprocess
import sys

PROGRAM = """
import sys
from workers.host.late_sympy import import_with_late_sympy

import_with_late_sympy("farm.building.variant")
print("sympy" in sys.modules)
import onnx_ir
print((onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 7}))
import sympy
print(isinstance(sympy.Max, type))
"""


def test_sympy_is_imported_only_when_used_and_then_works():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "8", "True"]
