"""Windows whose lanes are channels: pools, and convolutions that are depthwise or in narrow groups.

A workgroup takes a slab of the channels, a stretch of a line, and a band of such lines. It computes each line of the
input once, onto the stack and with its padding, so the loop over the taps tests no bounds.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, CpuKernel, Grid, ceil, loads, typical
from workers.iree_backend.kernels.families.product import Product, ProductBlock
from workers.iree_backend.kernels.families.sliding import Slide, both, taps_of
from workers.iree_backend.kernels.families.stencil import Combining, Stencil
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View
from workers.iree_backend.mlir.elements import ADDRESS, FLOAT
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, ceiling, greater, leftover, lesser, ravel, unravel
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span

SLAB = 64
"""The most channels of a workgroup, and so of a group."""
_PIXELS, _LONGEST_STRETCH = 8, 64
_BYTES_THAT_STAY_CACHED = 44 << 10
_DEEPEST_MAKER = 160
"""Each slab reads its input again, and each band computes its margins again. Past this that outweighs the gain."""


@dataclass(frozen=True)
class Share:
    """Of one workgroup."""

    stencil: Stencil
    slab: int
    stretch: int

    @property
    def line(self) -> int:
        """The most floats in a line of the input."""
        return self.slab * self.stencil.reach(self.stretch)


@dataclass(eq=False, kw_only=True)
class Window(CpuKernel):
    """`source` has the axes batch, one for each slide, and channel; or with a `maker`, those of its results."""

    family = "window"

    how: Combining
    source: Term
    batch: Expr
    slides: tuple[Slide, ...]
    total: Term
    depth: int = 1
    averages: bool = False
    """Each total is divided by the number of its taps that are inside the input."""
    weights: View | None = None
    """Packed in panels of one vector."""
    maker: Product | None = None
    share: Share = field(init=False)

    def __post_init__(self) -> None:
        fitting = (share for share in self._shares() if self._scratch_bytes(share) <= STACK_BYTES)
        if (widest := next(fitting, None)) is None:
            raise UnfitError("the window is too large")
        longer = range(
            widest.stretch, min(typical(self.slides[-1].places) + _PIXELS, _LONGEST_STRETCH + 1), _PIXELS
        )
        shares = [replace(widest, stretch=stretch) for stretch in longer if widest.stretch % _PIXELS == 0]
        self.share = [widest, *(s for s in shares if self._scratch_bytes(s) <= _BYTES_THAT_STAY_CACHED)][-1]

    def _shares(self) -> Iterator[Share]:
        """With ever less scratch."""
        *outer, last = self.slides
        lanes, pixels = self.cpu.lanes, min(typical(last.places), _PIXELS)
        # A dilated window may miss the input altogether, and onnxruntime then gives the lowest finite float.
        least = float(FLOAT.min) if any(slide.dilation > 1 for slide in self.slides) else -math.inf
        first = least if self.how == "greatest" else 0
        stencil = Stencil(
            self.how, lanes, pixels, taps_of(outer), last.taps, last.step, last.dilation, self.depth, first
        )
        unit = math.lcm(self.depth, self.maker.panels.tile.width if self.maker else lanes)
        widest = min(max(SLAB // unit, 1), math.ceil(typical(self.columns) / unit)) * unit
        for slab in range(widest, 0, -unit):
            yield Share(stencil, slab, pixels * (2 if typical(last.places) > _PIXELS else 1))
        yield Share(replace(stencil, pixels=1), unit, 1)
        for narrow in (4, 1) if self.how != "product" and not self.maker else ():
            yield Share(replace(stencil, pixels=1, lanes=narrow), narrow, 1)

    def _scratch_bytes(self, share: Share) -> int:
        made = self.maker.scratch_bytes(*self._made(share)) if self.maker else 0
        return share.stencil.lines * (4 * share.line + 8) + 4 * share.slab * share.stretch + made

    def _made(self, share: Share) -> tuple[int, int]:
        """The tiles and the panels of a line."""
        assert self.maker
        tile = self.maker.panels.tile
        return math.ceil(share.line // share.slab / tile.rows), share.slab // tile.width

    def with_maker(self, makers: Mapping[Buffer, CpuKernel]) -> CpuKernel:
        if len(self.slides) > 2 or any(slide.dilation > 1 for slide in self.slides):
            return self
        later = {view.buffer for term in self.results.values() for view in term.views()}
        for buffer in (view.buffer for view in self.source.views() if view.buffer not in later):
            if isinstance(maker := makers.get(buffer), Product) and self._is_worth_making(maker):
                with contextlib.suppress(UnfitError):
                    source = maker.inlined(self.source.reshaped((maker.rows, maker.columns)))
                    nodes = [*maker.nodes, *self.nodes]
                    joined = replace(self, source=source, maker=maker, nodes=nodes, signature=maker.signature)
                    joined.require_room(source)
                    return joined
        return self

    def _is_worth_making(self, maker: Product) -> bool:
        is_plain = maker.panels.sections == 1 and all(slide.results is None for slide in maker.slides)
        is_shallow = taps_of(maker.slides) * maker.panels.depth <= _DEEPEST_MAKER
        return is_plain and is_shallow and not maker.maker and maker.columns == self.columns

    def operands(self) -> Sequence[Term]:
        return [
            self.source,
            *loads(*filter(None, [self.weights])),
            *(self.maker.operands() if self.maker else ()),
        ]

    def sizes(self) -> Iterator[Expr]:
        yield from super().sizes()
        yield from (size for slide in self.slides for size in slide.sizes)
        yield from self.maker.sizes() if self.maker else ()

    @property
    def band(self) -> int:
        return 16 if self.maker else 8

    def grid(self) -> Grid:
        *outer, last = self.slides
        bands = product(
            [*(slide.places for slide in outer[:-1]), *(ceil(s.places, self.band) for s in outer[-1:])]
        )
        return ceil(self.columns, self.share.slab), ceil(last.places, self.share.stretch), self.batch * bands

    def write(self, frame: Frame) -> None:
        _Workgroup(self, frame).write()


class _Workgroup:
    def __init__(self, kernel: Window, frame: Frame) -> None:
        self.kernel, self.frame, self.code, self.stencil = kernel, frame, frame.code, kernel.share.stencil
        code, share, (across, along, self.band) = frame.code, kernel.share, frame.workgroup
        columns, last = typical(kernel.columns), kernel.slides[-1]
        self.start, self.first = across * share.slab, along * share.stretch
        self.count = share.slab if columns % share.slab == 0 else lesser(columns - self.start, share.slab)
        self.pixels = lesser(code.size(last.places) - self.first, share.stretch)
        self.whole = ceiling(self.pixels, self.stencil.pixels) * self.stencil.pixels
        self.reach, self.left = self.stencil.reach(self.whole), last.source(code, self.first, 0)
        self.vectors = ceiling(self.count, self.stencil.lanes)
        self.length = self.vectors * self.reach * self.stencil.lanes
        self.lines = code.scratch(FLOAT, self.stencil.lines * share.line)
        self.table = code.scratch(ADDRESS, self.stencil.lines)
        self.sums = code.scratch(FLOAT, share.slab * share.stretch)
        self.filler = code.constant(-math.inf if kernel.how == "greatest" else 0, FLOAT, self.stencil.lanes)
        self.made = kernel.maker and ProductBlock(kernel.maker, frame, *kernel._made(share))

    def write(self) -> None:
        code, kernel, stencil = self.code, self.kernel, self.stencil
        *outer, last = kernel.slides
        lengths = [code.size(slide.places) for slide in outer]
        batch, *places = unravel(self.band, [*lengths[:-1], *(ceiling(n, kernel.band) for n in lengths[-1:])])
        top = places[-1] * kernel.band if outer else 0
        weights = self.frame.address(kernel.weights) if kernel.weights else self.sums
        code.fill(self.lines, stencil.lines * self.length, self.filler)
        for number in code.range(0, lesser(lengths[-1] - top, kernel.band) if outer else 1):
            places[-1:] = [top + number] if outer else []
            self._advance(batch, places, number)
            own = weights + self.start * (stencil.weights // stencil.lanes)
            code.call(stencil.write, self.table, self.vectors, self.whole, own, self.sums)
            line = ravel([batch, *places], [0, *lengths]) * code.size(last.places)
            for span, sums in self._spans(self.sums, self.whole):
                for pixel in code.range(0, self.pixels):
                    total = (sums + pixel * stencil.lanes).load(span.lanes)
                    if kernel.averages:
                        axes = zip(kernel.slides, [*places, self.first + pixel], strict=True)
                        total /= code.number(math.prod(slide.inside(code, at) for slide, at in axes)).to(
                            FLOAT
                        )
                    row = line + self.first + pixel
                    kernel.store(Evaluation(self.frame, row, span=span, known={kernel.total: total}))

    def _spans(self, line: Pointer, pixels: Index) -> Iterator[tuple[Span, Pointer]]:
        """The slab's vectors, each with its part of a line."""
        lanes = self.stencil.lanes
        for span in self.code.spans(0, self.count, lanes, ragged=typical(self.kernel.columns) % lanes):
            yield replace(span, start=self.start + span.start), line + span.start * pixels

    def _advance(self, batch: Index, places: Sequence[Index], number: Index) -> None:
        """Lists the input's lines under the band's line `number`. New ones take the room of those left behind."""
        code, outer = self.code, self.kernel.slides[:-1]
        height = outer[-1].taps if outer else 1
        shift = min(outer[-1].step, height) if outer and outer[-1].dilation == 1 else height
        for tap in code.range(0, self.stencil.lines):
            taps = unravel(tap, [slide.taps for slide in outer])[1:]
            down = leftover(tap, height)
            line = self.lines + (tap - down + leftover(number * shift + down, height)) * self.length
            (self.table + tap).store(line.address)
            sources = [slide.source(code, *at) for slide, *at in zip(outer, places, taps, strict=True)]
            is_inside: Value | None = None
            for slide, source in zip(outer, sources, strict=True):
                if slide.overhangs:
                    is_inside = both(is_inside, code.number(source).is_within(code.size(slide.length)))
            is_new = code.number(number).equals(0) | (code.number(down) >= height - shift)
            with code.when(is_new if shift < height else None):
                with code.when(is_inside):
                    self._stage(line, [batch, *sources])
                if is_inside:
                    with code.when(~is_inside):
                        code.fill(line, self.length, self.filler)

    def _stage(self, line: Pointer, place: Sequence[Index]) -> None:
        code, kernel, lanes = self.code, self.kernel, self.stencil.lanes
        lengths = [code.size(slide.length) for slide in kernel.slides]
        low = greater(self.left, 0)
        count = lesser(self.left + self.stencil.reach(self.pixels), lengths[-1]) - low
        indices, row = place, low
        if self.made:
            indices, row, width = [], ravel([*place, low], [0, *lengths]), self.made.tile.width
            self.made.multiply(row, greater(count, 0), self.start // width, ceiling(self.count, width))
        for span, staged in self._spans(line + (low - self.left) * lanes, self.reach):
            for pixel in code.range(0, count):
                known = {}
                if self.made:
                    sums = self.made.sums + (span.start - self.start) + pixel * self.made.pitch
                    known[self.made.kernel.total] = sums.load(span.lanes)
                evaluate = Evaluation(self.frame, *indices, row + pixel, span=span, known=known)
                (staged + pixel * lanes).store(evaluate.vector(kernel.source))
