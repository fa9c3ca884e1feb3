import subprocess
import sys

OWN_PROCESS = """
import sys
from workers.host.late_imports import import_less

import_less()
import onnx_ir
print("sympy.core" in sys.modules)
print((onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 7}))
import sympy.core
print(isinstance(sympy.Max, type))
"""

CALLER = """
import sys
import farm

seen = set()
sys.addaudithook(lambda event, _: event == "import" and seen.add(type(sys.modules.get("sympy")).__name__))
assert farm.plan(sys.argv[1], cache=sys.argv[2]).ok
print(*sorted(seen))
"""


def printed_by(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def test_sympy_is_imported_only_when_used_and_then_works():
    assert printed_by(OWN_PROCESS) == ["False", "8", "True"]


def test_a_calling_program_never_holds_a_stand_in(lab):
    model = lab.save("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert printed_by(CALLER, model, lab.cache) == ["NoneType", "module"]
