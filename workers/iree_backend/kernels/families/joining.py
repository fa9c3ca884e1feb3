"""Concatenation along the innermost axis, so that a chain keeps its layout, and what follows can be fused."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workers.iree_backend.kernels.families.kernel import InRowBlocks, typical
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.sizes import Index


@dataclass(eq=False, kw_only=True)
class Joining(InRowBlocks):
    family = "join"

    parts: tuple[tuple[Term, int], ...]
    """Each with its number of columns."""
    total: Term

    def operands(self) -> Sequence[Term]:
        return [part for part, _ in self.parts]

    def write(self, frame: Frame) -> None:
        self.write_rows(frame, self.own_rows(frame))

    def write_rows(self, frame: Frame, rows: Iterable[Index]) -> None:
        """A row is put together on the stack, so that the code of the results stands once."""
        code, lanes, columns = frame.code, 2 * self.cpu.lanes, typical(self.columns)
        whole = code.scratch(FLOAT, columns)
        for row in rows:
            start = 0
            for part, width in self.parts:
                for span in code.spans(0, width, lanes):
                    (whole + start + span.start).store(Evaluation(frame, row, span=span).vector(part))
                start += width
            self.finish(frame, row, code.spans(0, columns, lanes), {self.total: whole})
