"""Products with weights that stay packed in blocks of codes. One row of them runs at the speed of memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from passes.symbolic.expr import extremum
from workers.iree_backend.kernels.families.codes import Codes
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, CpuKernel, Grid, ceil, loads, typical
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import FLOAT, UINT8
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, ceiling, lesser
from workers.iree_backend.mlir.vectors import Span, first_lanes

_ROWS = 16
_STAGED_BYTES = 32 << 10
_LEAST_SHARE_BYTES = 48 << 10
"""Of weights for one workgroup: a few microseconds."""
_MOST_SHARES = 32


@dataclass(eq=False, kw_only=True)
class BlockedProduct(CpuKernel):
    """A workgroup stages its rows itself, a slab of their depth at a time, and multiplies them by its panels."""

    family = "product"

    source: Term
    depth: int
    packed: View
    codes: Codes
    total: Term

    def operands(self) -> Sequence[Term]:
        return [self.source, *loads(self.packed)]

    def grid(self) -> Grid:
        """Few rows need their columns cut finely, to keep the cores busy. Many are better staged only once."""
        down, worthwhile = ceil(self.rows, _ROWS), self._panels * self._panel_bytes // _LEAST_SHARE_BYTES
        shares = min(1 << max(worthwhile.bit_length() - 1, 0), _MOST_SHARES, self._panels)
        least = -(-self._panels // self._most_panels)
        return extremum("max", [shares // extremum("max", [down, 1]), Expr.of(least)]), down

    @property
    def _panels(self) -> int:
        return -(-typical(self.columns) // self.codes.tile.width)

    @property
    def _blocks(self) -> int:
        return -(-self.depth // self.codes.block)

    @property
    def _panel_bytes(self) -> int:
        return 4 * self._blocks * self.codes.length

    @property
    def _most_panels(self) -> int:
        return (STACK_BYTES - _STAGED_BYTES) // (4 * _ROWS * self.codes.tile.width)

    def write(self, frame: Frame) -> None:
        code, codes, (across, down, _), width = frame.code, self.codes, frame.workgroup, self.codes.tile.width
        shares, first_row = code.size(Expr.of(self.grid()[0])), down * _ROWS
        first_panel = across * self._panels // shares
        panels = (across + 1) * self._panels // shares - first_panel
        rows = lesser(code.size(self.rows) - first_row, _ROWS)
        block_bytes = codes.block // codes.chunk * codes.chunk_bytes
        # Few rows take a deep slab, so that a decoder's step reads its weights straight through.
        slabs = ceiling(self._blocks, _STAGED_BYTES // block_bytes // rows)
        slab, staged = ceiling(self._blocks, slabs), code.scratch(UINT8, _STAGED_BYTES)
        sums = code.scratch(FLOAT, _ROWS * self._most_panels * width)
        code.fill(sums, panels * rows * width, code.constant(0, FLOAT, width))
        for turn in code.range(0, slabs):
            first = turn * slab
            blocks = lesser(self._blocks - first, slab)
            for row in code.range(0, rows):
                self._stage(frame, first_row + row, first, blocks, staged + row * slab * block_bytes)
            for number in code.range(0, panels):
                panel = (
                    frame.address(self.packed)
                    + ((first_panel + number) * self._blocks + first) * codes.length
                )
                own = sums + number * rows * width
                code.call(codes.multiply, staged, slab * block_bytes, rows, blocks, panel, own)
        columns, start = typical(self.columns), first_panel * width
        for row in code.range(0, rows):
            for span in code.spans(
                start, lesser(panels * width, columns - start), width, ragged=columns % width
            ):
                total = (sums + ((span.start - start) * rows + row * width)).load(span.lanes)
                self.store(Evaluation(frame, first_row + row, span=span, known={self.total: total}))

    def _stage(self, frame: Frame, row: Index, first: Index, blocks: Index, staged: Pointer) -> None:
        """What rounds the depth up to whole blocks is 0."""
        code, codes, lanes = frame.code, self.codes, self.codes.chunk
        for chunk in code.range(0, blocks * (codes.block // lanes)):
            start, mask = first * codes.block + chunk * lanes, None
            if self.depth % codes.block:
                mask = first_lanes(code.number(self.depth - start), lanes)
            span = Span(start, lanes, mask)
            x = span.filled(Evaluation(frame, row, span=span).vector(self.source), lanes, 0)
            codes.stage(x, staged + chunk * codes.chunk_bytes)
