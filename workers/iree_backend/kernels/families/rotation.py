"""Rounds each row of a product's input to 8 bits with a scale of its own, after the rotation that its weights had."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from farm_runtime.bundle.narrowing import STEPS, runs_of
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, InRowBlocks, Sealed, typical
from workers.iree_backend.kernels.families.sweep import CACHE_LINE
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.elements import FLOAT, INT32, UINT8
from workers.iree_backend.mlir.fast_functions import above, fma
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, listed, over_lanes, shuffle

_ROUNDING = 1.5 * 2**23
"""Adding it rounds to an integer, and leaves that in the low bits."""
_LEAST_TOP = 2.0**-120
"""The steps of a smaller one would have no finite inverse."""


def zero_point_of(dtype: DataType) -> int:
    return 128 * (dtype == UINT8)


@dataclass(eq=False, kw_only=True)
class Rotation(Sealed, InRowBlocks):
    """Its results are the integers, and each row's scale. That is NaN for a row which is not finite."""

    family = "rotation"

    source: Term
    """With the factors of its channels."""

    def operands(self) -> Sequence[Term]:
        return [self.source]

    def write(self, frame: Frame) -> None:
        code, lanes, depth = frame.code, self.cpu.lanes, typical(self.columns)
        integers, scales = (frame.pointers[result] for result in self.results)
        kept = code.scratch(FLOAT, depth) if 4 * depth <= STACK_BYTES else None
        for row in self.own_rows(frame):
            # As integers, a NaN's bits are above all others.
            tops = [code.constant(0, INT32, lanes)]
            for span, vector in self._rotated(frame, row, tops):
                tops[0] = tops[0].maximum(span.filled(abs(vector), lanes, 0).bits_as(INT32))
                if kept:
                    (kept + span.start).store(vector)
            top = over_lanes(tops[0], Value.maximum).bits_as(FLOAT)
            (scales + row).store(fma(top, 0, top * (1 / STEPS)))
            inverse, shift = STEPS / above(top, _LEAST_TOP), _ROUNDING + zero_point_of(self._stored)
            spans = code.spans(0, depth, 4 * lanes)
            for span, vector in (
                ((each, (kept + each.start).load(each.lanes)) for each in spans)
                if kept
                else self._rotated(frame, row, [])
            ):
                rounded = fma(vector, inverse, shift).bits_as(INT32).to(self._stored)
                (integers + (row * depth + span.start)).store(rounded)

    @property
    def _stored(self) -> DataType:
        return self.cpu.integers.activations

    def _rotated(self, frame: Frame, row: Index, carried: list[Value]) -> Iterator[tuple[Span, Value]]:
        """A block at a time, in registers. The same block of the next row is fetched meanwhile."""
        distant = [
            view for view in self.source.views() if not view.buffer.is_constant and view.is_dense_along(-1)
        ]
        for start, end, block in runs_of(typical(self.columns)):
            lanes = min(self.cpu.lanes, block)
            for first in frame.code.range(start, end, block, carried):
                spans = [Span(first + at, lanes) for at in range(0, block, lanes)]
                vectors = [Evaluation(frame, row, span=span).vector(self.source) for span in spans]
                for view, span in itertools.product(distant, spans[:: CACHE_LINE // 4 // lanes or 1]):
                    frame.address(view, row + 1, span.start).prefetch()
                yield from zip(spans, _mixed(vectors), strict=True)


def _mixed(vectors: list[Value]) -> list[Value]:
    """The Hadamard matrix times their elements: sums and differences of halves, down to those of neighbouring lanes."""
    if half := len(vectors) // 2:
        pairs = list(zip(_mixed(vectors[:half]), _mixed(vectors[half:]), strict=True))
        return [*(low + high for low, high in pairs), *(low - high for low, high in pairs)]
    (vector,), lanes = vectors, range(vectors[0].lanes)
    for bit in (1 << power for power in range(vector.lanes.bit_length() - 1)):
        signs = listed(vector.block, [-1 if lane & bit else 1 for lane in lanes], FLOAT)
        vector = fma(vector, signs, shuffle(vector, vector, [lane ^ bit for lane in lanes]))
    return [vector]
