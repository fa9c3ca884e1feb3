"""Concatenation along the innermost axis, so that a chain keeps its layout, and what follows can be fused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.iree_backend.kernels.families.kernel import InRowBlocks
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term


@dataclass(eq=False, kw_only=True)
class Joining(InRowBlocks):
    family = "join"

    parts: tuple[tuple[Term, int], ...]
    """Each with its number of columns."""
    total: Term

    def operands(self) -> Sequence[Term]:
        return [part for part, _ in self.parts]

    def write(self, frame: Frame) -> None:
        for row in self.own_rows(frame):
            start = 0
            for part, width in self.parts:
                for span in frame.code.spans(0, width, 2 * self.cpu.lanes):
                    known = {self.total: Evaluation(frame, row, span=span)(part)}
                    moved = replace(span, start=span.start + start)
                    self.store(Evaluation(frame, row, span=moved, known=known))
                start += width
