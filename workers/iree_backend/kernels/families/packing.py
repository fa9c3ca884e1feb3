"""Lays weights out in the order in which a product's tiles read them. It runs once, when the module loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workers.iree_backend.kernels.families.kernel import CpuKernel, Grid
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.elements import INT32, bytes_of
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, leftover, lesser, unravel


@dataclass(frozen=True)
class Panels:
    """A panel holds the weights of one tile's columns: tap by tap, then word by word, then column by column.

    Each group and phase has a section of panels. If it `is_corrected`, bytes are multiplied as they are, and
    their zero points are taken off afterwards. For that a panel ends with each column's sum and zero point, and a
    section with a panel of ones, which sums the rows.
    """

    tile: Tile
    groups: int
    filters: tuple[int, ...]
    phases: tuple[int, ...]
    depth: int
    columns: int
    is_corrected: bool

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(-(-size // phases) for size, phases in zip(self.filters, self.phases, strict=True))

    @property
    def words(self) -> int:
        return -(-self.depth // self.tile.dot.group)

    @property
    def count(self) -> int:
        return -(-self.columns // self.tile.width)

    @property
    def sections(self) -> int:
        return self.groups * math.prod(self.phases)

    @property
    def length(self) -> int:
        """Of one panel."""
        return (math.prod(self.taps) * self.words + 2 * self.is_corrected) * self.tile.line

    @property
    def total_length(self) -> int:
        return self.sections * (self.count + self.is_corrected) * self.length

    @property
    def line_bytes(self) -> int:
        return self.tile.line * bytes_of(self.tile.dot.weights)

    def panel(self, packed: Pointer, section: Index, number: Index) -> Pointer:
        return packed + (section * (self.count + self.is_corrected) + number) * self.length

    def corrections(self, panel: Pointer) -> tuple[Pointer, Pointer]:
        """The columns' sums, and their zero points."""
        sums = (panel + (self.length - 2 * self.tile.line)).of(INT32)
        return sums, sums + self.tile.width


@dataclass(eq=False, kw_only=True)
class Packing(CpuKernel):
    """`weights` and `zero_point` have the axes group, filter..., depth and column."""

    family = "layout"

    panels: Panels
    weights: Term
    zero_point: Term | None = None

    def operands(self) -> Sequence[Term]:
        return [self.weights, *([self.zero_point] if self.zero_point else [])]

    def grid(self) -> Grid:
        return self.panels.count + self.panels.is_corrected, self.panels.sections

    def write(self, frame: Frame) -> None:
        code, panels, (number, section, _) = frame.code, self.panels, frame.workgroup
        width, per_word = panels.tile.width, panels.tile.dot.group
        (packed,) = self.results
        panel = panels.panel(frame.pointers[packed], section, number)
        group, *phases = unravel(section, panels.phases)

        def column(lane: Index) -> Index:
            return lesser(number * width + lane, panels.columns - 1)

        if self.zero_point is not None:
            sums, zero_points = panels.corrections(panel)
            for lane in code.range(0, width):
                (sums + lane).store(code.constant(0, INT32))
                place = (group, *[0] * (len(phases) + 1), column(lane))
                (zero_points + lane).store(frame.element(self.zero_point.cast(INT32), *place))
        for tap in code.range(0, math.prod(panels.taps)):
            taps = unravel(tap, panels.taps)[1:]
            places = [t * count + phase for t, count, phase in zip(taps, panels.phases, phases, strict=True)]
            for depth in code.range(0, panels.words * per_word):
                # What rounds the depth and the filter up to whole words and phases is 0.
                is_real = code.number(depth) < panels.depth
                for at, size in zip(places, panels.filters, strict=True):
                    is_real &= code.number(at) < size
                sizes = zip((*places, depth), (*panels.filters, panels.depth), strict=True)
                indices = [lesser(at, size - 1) for at, size in sizes]
                word = tap * panels.words + depth // per_word
                line = panel + word * panels.tile.line + leftover(depth, per_word)
                for lane in code.range(0, width):
                    weight = frame.element(self.weights, group, *indices, column(lane))
                    if self.zero_point is not None:
                        weight = number.equals(panels.count).choose(1, weight)
                    weight = is_real.choose(weight, 0)
                    (line + lane * per_word).store(weight)
                    if self.zero_point is not None:
                        (sums + lane).store((sums + lane).load() + weight.to(INT32))
