"""The routines with which a module refuses what only a run can tell: bad indices, and empty tensors."""

from farm_runtime.bundle.calls import FAULT
from workers.iree_backend.link.conventions import I64, OUT_OF_RANGE, REPORT_LENGTH, VIEW, Global
from workers.iree_backend.link.program import tensors
from workers.iree_backend.link.writer import Register, VmWriter, routine
from workers.messages.results import Piece

_FIELDS = [Global(f"farm.fault_{field}", I64) for field in ("step", "input", "element", "least", "limit")]
STEP, _INPUT, *_REPORTED = _FIELDS
"""The step is noted before anything that may refuse the call, so that a session can tell whose node it was."""


@routine(VIEW)
def require_elements(w: VmWriter, view: Register) -> None:
    """A session has sent an empty tensor to onnxruntime instead."""
    with w.when(w.has_session().equals(0)):
        has_some = w.call(tensors.elements, view, 0).is_set()
        w.require(has_some, "a tensor is empty, and the compiled code was not seen to handle that")


def fault_telling() -> list[str]:
    w = VmWriter()
    w.give(*map(w.load, _FIELDS))
    return [*(each.declaration for each in _FIELDS), w.function(FAULT, is_exported=True)]


def report_reader(piece: Piece) -> str:
    """`PREFIX.read_report(report)`, which fails if the report tells of a bad element."""
    w = VmWriter()
    buffer = w.call(tensors.readable, *w.takes(VIEW), 8 * REPORT_LENGTH)
    with w.when(failed := w.call("hal.buffer.load", buffer, 0, 4)):
        for number, field in enumerate(_REPORTED, 1):
            w.store(field, w.call(tensors.word, buffer, 8 * number))
        for number, complaint in enumerate(piece.complaints, 1):
            w.store(_INPUT, complaint.input)
            is_other = failed.differs(number)
            if complaint.what:
                w.require(is_other, f"{complaint.node}: the {complaint.what} is out of range", OUT_OF_RANGE)
            else:
                w.require(is_other, f"{complaint.node}: it would divide an integer by 0")
    return w.function(f"{piece.prefix}.read_report")
