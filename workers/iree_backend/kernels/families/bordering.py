"""A copy of an image inside a border, with its channels last."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from passes.symbolic.expr import ONE, product
from workers.iree_backend.kernels.families.kernel import Grid, Sealed, typical
from workers.iree_backend.kernels.families.sliding import both
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, greater, lesser, unravel
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import woven

FEW_CHANNELS = 4
MODES = ("constant", "edge", "reflect")


@dataclass(frozen=True)
class Border:
    """Along one axis: the input's `length` lies `head` into the result's `whole` length."""

    head: Expr
    length: Expr
    whole: Expr


@dataclass(eq=False, kw_only=True)
class Bordering(Sealed):
    """`source` has the axes batch, one for each border, and channel. A workgroup takes one line."""

    family = "border"

    source: Term
    batch: Expr
    borders: tuple[Border, ...]
    mode: str
    filler: Term

    def operands(self) -> Sequence[Term]:
        return self.source, self.filler

    def sizes(self) -> Iterator[Expr]:
        yield from super().sizes()
        yield from (size for border in self.borders for size in (border.head, border.length, border.whole))

    def grid(self) -> Grid:
        return (self.batch * product(border.whole for border in self.borders[:-1]),)

    def write(self, frame: Frame) -> None:
        code, (*outer, last), (result,) = frame.code, self.borders, self.results
        channels, width = typical(self.columns), code.size(last.whole)
        line = frame.pointers[result] + frame.workgroup[0] * width * channels
        batch, *places = unravel(frame.workgroup[0], [code.size(border.whole) for border in outer])
        sources, is_inside = [batch], None
        for border, place in zip(outer, places, strict=True):
            source, is_within = self._source(frame, border, place)
            sources, is_inside = [*sources, source], both(is_inside, is_within)
        is_planar = all(view.stride(-2) == ONE for view in self.source.views())
        if self.mode == "constant" and channels <= FEW_CHANNELS and is_planar:
            self._fill(frame, line, width * channels)
            with code.when(is_inside):
                self._weave(frame, line + code.size(last.head) * channels, sources)
            return
        for pixel in code.range(0, width):
            source, is_within = self._source(frame, last, pixel)
            start = line + pixel * channels
            is_read = both(is_inside, is_within) if self.mode == "constant" else None
            with code.when(is_read):
                for span in code.spans(0, channels, self.cpu.lanes):
                    (start + span.start).store(
                        Evaluation(frame, *sources, source, span=span).vector(self.source)
                    )
            if is_read:
                with code.when(~is_read):
                    self._fill(frame, start, channels)

    def _fill(self, frame: Frame, start: Pointer, count: Index) -> None:
        for span in frame.code.spans(0, count, self.cpu.lanes):
            (start + span.start).store(frame.element(self.filler).spread(span.lanes), span.mask)

    def _source(self, frame: Frame, border: Border, place: Index) -> tuple[Index, Value]:
        """The place in the input to read, and whether it is the result's own."""
        length = frame.code.size(border.length)
        own = frame.code.number(place - frame.code.size(border.head))
        source = length - 1 - abs(length - 1 - abs(own)) if self.mode == "reflect" else own
        return greater(lesser(source, length - 1), 0), own.is_within(length)

    def _weave(self, frame: Frame, line: Pointer, sources: Sequence[Index]) -> None:
        """From one plane for each channel, in vectors along the line."""
        code, channels, rank = frame.code, typical(self.columns), len(sources) + 2
        planes = self.source.transposed([*range(rank - 2), rank - 1, rank - 2])
        for span in code.spans(0, code.size(self.borders[-1].length), self.cpu.lanes):
            values = [Evaluation(frame, *sources, at, span=span).vector(planes) for at in range(channels)]
            (line + span.start * channels).store(woven(values), span.mask and woven([span.mask] * channels))
