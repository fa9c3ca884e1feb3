"""Kernels that go through a decoder's tokens in turn, with a state that the next call takes up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from passes.shapes import Expr
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, CpuKernel, Grid, ceil, loads, typical
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.mlir.fast_functions import fma
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, unwoven, woven

_CHANNELS = 256
"""Of one workgroup."""
_LONGEST_HISTORY = 16
_VECTORS = 4
"""Of a state's row. Their corrections and their sums then fill half of AVX2's registers."""


@dataclass(eq=False, kw_only=True)
class Stateful(CpuKernel):
    """Later nodes may extend `total`, but the result that is `state` it stores by itself.

    A workgroup reads its part of the past state before it writes any, so the two may have one memory.
    """

    batch: Expr
    tokens: Expr
    past: View | None
    state: Term
    total: Term = field(default_factory=partial(Term, "total", FLOAT))

    def operands(self) -> Sequence[Term]:
        return loads(self.past) if self.past else []

    def successions(self) -> dict[Buffer, Buffer]:
        past = self.past
        return {result: past.buffer for result in self._presents if past and past.is_whole}

    def inlined(self, term: Term) -> Term:
        if any(view.buffer in self._presents for view in term.views()):
            raise UnfitError("the state is complete only after the last token")
        return super().inlined(term)

    def store(self, evaluate: Evaluation) -> None:
        for result, term in self.results.items():
            if term is not self.state:
                evaluate.store(term, self.place(result))

    @property
    def _presents(self) -> list[Buffer]:
        """Empty if nothing reads the state."""
        return [result for result, term in self.results.items() if term is self.state]

    def _recalled(self, frame: Frame, *indices: Index, span: Span) -> Value:
        if self.past is None:
            return frame.code.constant(0, FLOAT, span.lanes)
        return Evaluation(frame, *indices, span=span).vector(*loads(self.past)).to(FLOAT)

    def _hand_on(self, frame: Frame, place: Index, line: Value) -> None:
        for result in self._presents:
            (frame.pointers[result] + place).store(line.to(result.dtype))


@dataclass(eq=False, kw_only=True)
class CausalConvolution(Stateful):
    """`source` has the axes batch, token and channel, and so has the result. `past` has one row for each batch."""

    family = "causal"

    source: Term
    weights: Term
    """With one axis, in which each channel's taps are neighbours."""
    taps: int
    dilation: int
    has_channels_last: bool
    """In the state."""

    def __post_init__(self) -> None:
        if self.history > _LONGEST_HISTORY:
            raise UnfitError("its window is too long")

    @property
    def history(self) -> int:
        return (self.taps - 1) * self.dilation

    def operands(self) -> Sequence[Term]:
        return [*super().operands(), self.source, self.weights]

    def grid(self) -> Grid:
        return ceil(self.columns, _CHANNELS), self.batch

    def write(self, frame: Frame) -> None:
        code, (block, batch, _), channels = frame.code, frame.workgroup, typical(self.columns)
        first, lanes, history = block * _CHANNELS, self.cpu.lanes, self.history
        spans = partial(
            code.spans, first, lesser(channels - first, _CHANNELS), lanes, ragged=channels % lanes
        )
        weights, earlier = (
            [code.scratch(FLOAT, _CHANNELS) + (0 - first) for _ in range(count)]
            for count in (self.taps, history)
        )
        for span in spans():
            taps = Evaluation(frame, span=Span(span.start * self.taps, span.lanes * self.taps))
            parts = [self._recalled(frame, batch, span=part) for part in self._in_state(span)]
            lines = parts if self.has_channels_last else unwoven(parts[0], history)
            _store_each([*weights, *earlier], span, [*unwoven(taps.vector(self.weights), self.taps), *lines])
        for token in code.range(0, tokens := code.size(self.tokens)):
            for span in spans():
                window = [
                    *_load_each(earlier, span),
                    Evaluation(frame, batch, token, span=span).vector(self.source),
                ]
                _store_each(earlier, span, window[1:])
                total = code.constant(0, FLOAT, span.lanes)
                for weight, line in zip(_load_each(weights, span), window[:: self.dilation], strict=True):
                    total = fma(weight, line, total)
                self.store(Evaluation(frame, batch * tokens + token, span=span, known={self.total: total}))
        for span in spans():
            lines = _load_each(earlier, span)
            for part, line in zip(
                self._in_state(span), lines if self.has_channels_last else [woven(lines)], strict=True
            ):
                self._hand_on(frame, batch * channels * history + part.start, line)

    def _in_state(self, span: Span) -> list[Span]:
        """Where the history of these channels lies."""
        if self.has_channels_last:
            return [Span(span.start + at * typical(self.columns), span.lanes) for at in range(self.history)]
        return [Span(span.start * self.history, span.lanes * self.history)]


def _load_each(rows: Sequence[Pointer], span: Span) -> list[Value]:
    return [(row + span.start).load(span.lanes) for row in rows]


def _store_each(rows: Sequence[Pointer], span: Span, lines: Sequence[Value]) -> None:
    for row, line in zip(rows, lines, strict=True):
        (row + span.start).store(line)


@dataclass(eq=False, kw_only=True)
class LinearAttention(Stateful):
    """A state's columns do not depend on each other. So a strip of them goes through all the tokens, on the stack.

    The operands have the axes batch, token, head and column, and a result's rows are the first three.
    """

    family = "linear"

    queries: Term
    keys: Term
    values: Term
    kept: Term | None
    """The share of each row of the state that outlasts a token."""
    rate: Term | None
    """Of the delta rule."""
    heads: tuple[int, int, int]
    """Of the queries, the keys and the states."""
    depth: int

    def __post_init__(self) -> None:
        if not self._strip:
            raise UnfitError("the heads are too deep")

    @property
    def _strip(self) -> int:
        lanes = self.cpu.lanes
        return max(min(_VECTORS, (STACK_BYTES // 4 // self.depth - 4) // lanes), 0) * lanes

    def operands(self) -> Sequence[Term]:
        gates = filter(None, (self.kept, self.rate))
        return [*super().operands(), self.queries, self.keys, self.values, *gates]

    def grid(self) -> Grid:
        return self.heads[2], self.batch

    def write(self, frame: Frame) -> None:
        code, (head, batch, _), width = frame.code, frame.workgroup, typical(self.columns)
        strip = code.scratch(FLOAT, self.depth * self._strip)
        vectors = [code.scratch(FLOAT, self.depth) for _ in range(4)]
        for span in code.spans(0, width, self._strip):
            for row in code.range(0, self.depth):
                (strip + row * self._strip).store(self._recalled(frame, batch, head, row, span=span))
            for token in code.range(0, code.size(self.tokens)):
                self._take_in(frame, token, span, strip, *vectors)
            for row in code.range(0, self.depth):
                place = ((batch * self.heads[2] + head) * self.depth + row) * width + span.start
                self._hand_on(frame, place, (strip + row * self._strip).load(span.lanes))

    def _take_in(self, frame: Frame, token: Index, span: Span, strip: Pointer, *vectors: Pointer) -> None:
        code, (head, batch, _), (queries, keys, states) = frame.code, frame.workgroup, self.heads
        (query, key, kept, probe), results = vectors, max(queries, states)

        def stage(term: Term, own: Index, place: Pointer) -> None:
            for part in code.spans(0, self.depth, self.cpu.lanes):
                (place + part.start).store(Evaluation(frame, batch, token, own, span=part).vector(term))

        def times_strip(vector: Pointer, news: Value | None = None) -> Value:
            """With `news`, each row is brought up to date first."""
            total = [code.constant(0, FLOAT, span.lanes)]
            for row in code.range(0, self.depth, carried=total):
                line = (place := strip + row * self._strip).load(span.lanes)
                if news is not None:
                    line = fma(news, (key + row).load(), line * (kept + row).load() if self.kept else line)
                    place.store(line)
                total[0] = fma(line, (vector + row).load(), total[0])
            return total[0]

        def answer(member: Index, news: Value | None = None) -> None:
            own = head * (results // states) + member
            stage(self.queries, own // (results // queries), query)
            row = (batch * code.size(self.tokens) + token) * results + own
            self.store(Evaluation(frame, row, span=span, known={self.total: times_strip(query, news)}))

        stage(self.keys, head // (states // keys), key)
        if self.kept:
            stage(self.kept, head, kept)
        given = Evaluation(frame, batch, token, head, span=span)
        news = given.vector(self.values)
        if self.rate:
            for part in code.spans(0, self.depth, self.cpu.lanes) if self.kept else ():
                factors = _load_each([key, kept], part)
                (probe + part.start).store(factors[0] * factors[1])
            news = (news - times_strip(probe if self.kept else key)) * given(self.rate)
        answer(0, news)
        for member in code.range(1, results // states):
            answer(member)
