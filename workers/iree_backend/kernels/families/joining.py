"""Concatenation along the innermost axis, so that a chain keeps its layout, and what follows can be fused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.iree_backend.kernels.families.kernel import WORKGROUP_ELEMENTS, Grid, Kernel, ceil, typical
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.sizes import lesser


@dataclass(eq=False, kw_only=True)
class Joining(Kernel):
    family = "join"

    parts: tuple[tuple[Term, int], ...]
    """Each with its number of columns."""
    total: Term

    def operands(self) -> Sequence[Term]:
        return [part for part, _ in self.parts]

    @property
    def _block(self) -> int:
        return max(WORKGROUP_ELEMENTS // typical(self.columns), 1)

    def grid(self) -> Grid:
        return (ceil(self.rows, self._block),)

    def write(self, frame: Frame) -> None:
        code, first = frame.code, frame.workgroup[0] * self._block
        for row in code.range(first, lesser(first + self._block, code.size(self.rows))):
            start = 0
            for part, width in self.parts:
                for span in code.spans(0, width, 2 * self.cpu.lanes):
                    known = {self.total: Evaluation(frame, row, span=span)(part)}
                    self.store(
                        Evaluation(frame, row, span=replace(span, start=span.start + start), known=known)
                    )
                start += width
