"""The routines with which a module refuses what only a run can tell: bad indices, and empty tensors."""

from farm_runtime.bundle.calls import FAULT
from workers.iree_backend.link.conventions import (
    BUFFER,
    FUNCTION_ATTRIBUTES,
    INVALID_ARGUMENT,
    OUT_OF_RANGE,
    REPORT_LENGTH,
    SESSION_PRESENT,
    VIEW,
)
from workers.iree_backend.link.program.writer import VmWriter
from workers.messages.results import Piece

_FIELDS = ("step", "input", "element", "least", "limit")

ROUTINES = f"""
{"".join(f"vm.global.i64 private mutable @farm.fault_{field} : i64 " for field in _FIELDS)}
vm.func private @{FAULT}() -> ({", ".join(["i64"] * len(_FIELDS))}) {{
  {" ".join(f"%{field} = vm.global.load.i64 @farm.fault_{field} : i64" for field in _FIELDS)}
  vm.return {", ".join(f"%{field}" for field in _FIELDS)} : {", ".join(["i64"] * len(_FIELDS))}
}}
vm.export @{FAULT}

// A session has sent such a tensor to onnxruntime instead.
vm.func private @farm.require_elements(%view: {VIEW}) {FUNCTION_ATTRIBUTES} {{
  %has_session = vm.import.resolved @{SESSION_PRESENT} : i32
  vm.cond_br %has_session, ^done, ^alone
^alone:
  %first = vm.const.i32 0
  %count = vm.call @farm.elements(%view, %first) : ({VIEW}, i32) -> i64
  %has_some = vm.cmp.nz.i64 %count : i64
  vm.cond_br %has_some, ^done, ^empty
^empty:
  %status = vm.const.i32 {INVALID_ARGUMENT}
  vm.fail %status, "a tensor is empty, and the compiled code was not seen to handle that"
^done:
  vm.return
}}
"""


def noting_step(number: str) -> str:
    """Before anything that may refuse the call, so that a session can tell whose node it was."""
    return f"vm.global.store.i64 {number}, @farm.fault_step : i64"


def report_reader(piece: Piece) -> str:
    """`PREFIX.read_report(report)`, which fails if the report tells of a bad element."""
    w = VmWriter()
    buffer = w.call("farm.readable", [("%report", VIEW), (w.i64(8 * REPORT_LENGTH), "i64")], BUFFER)

    def field(number: int) -> str:
        return w.call("farm.word", [(buffer, BUFFER), (w.i64(8 * number), "i64")], "i64")

    failed = w.call("hal.buffer.load", [(buffer, BUFFER), (w.i64(0), "i64"), (w.i32(4), "i32")], "i32")
    w.verbatim(f"vm.cond_br {failed}, ^failed, ^passed", "^passed:", "vm.return", "^failed:")
    for number, name in enumerate(_FIELDS[2:], 1):
        w.verbatim(f"vm.global.store.i64 {field(number)}, @farm.fault_{name} : i64")
    for number, complaint in enumerate(piece.complaints, 1):
        w.verbatim(f"vm.global.store.i64 {w.i64(complaint.input)}, @farm.fault_input : i64")
        is_other = w.add(f"vm.cmp.ne.i32 {failed}, {w.i32(number)} : i32")
        if complaint.what:
            w.require(is_other, f"{complaint.node}: the {complaint.what} is out of range", OUT_OF_RANGE)
        else:
            w.require(is_other, f"{complaint.node}: it would divide an integer by 0")
    w.give([])
    return w.function(f"{piece.prefix}.read_report", [("%report", VIEW)], [])
