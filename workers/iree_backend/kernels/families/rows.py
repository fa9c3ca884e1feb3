"""Elementwise work, norms and softmax: each reduction is a pass over data that the last one left in the cache."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.families.kernel import WORKGROUP_ELEMENTS, CpuKernel, Grid, ceil, typical
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import REDUCTIONS, Term, walk
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View
from workers.iree_backend.mlir.elements import DOUBLE, FLOAT
from workers.iree_backend.mlir.fast_functions import above, below, keeping_nan
from workers.iree_backend.mlir.sizes import Index, greater, lesser
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import Span, over_lanes

_MOST_PASSES = 4
_LONGEST_FLOAT_SUM = 1024
"""In one lane. A longer sum is kept in float64, or it would drift."""
_NEUTRAL = {"sum": 0, "mean": 0, "top": -math.inf, "greatest": -math.inf, "least": math.inf}


@dataclass(eq=False, kw_only=True)
class RowKernel(CpuKernel):
    """It reduces each row, if `reduces`; or with a `run`, each column of so many rows in turn."""

    family = "rows"

    reduces: bool = False
    run: Expr | None = None

    def sizes(self) -> Iterator[Expr]:
        yield from (*super().sizes(), self.run or ONE)

    def fused(self, term: Term, shape: Sequence[Expr], axes: range) -> Term:
        if axes:
            return self._reducing(term, shape, axes)
        if self.reduces and product(shape) == self._reduced_length:
            return self.inlined(term.mapped(self._spread))
        return super().fused(term, shape, axes)

    def place(self, result: Buffer) -> View:
        return (
            self._spread(View.whole(result, [result.length]))
            if self._is_reduced(result)
            else super().place(result)
        )

    def _reducing(self, term: Term, shape: Sequence[Expr], axes: range) -> Term:
        """The first reduction decides what the rows are."""
        before, run, after = (
            product(part) for part in (shape[: axes[0]], shape[axes[0] : axes.stop], shape[axes.stop :])
        )
        space = (before, run, None) if after == ONE else (before * run, after, run)
        is_settled = self.reduces or space[0] * space[1] != self.rows * self.columns
        if is_settled and space != (self.rows, self.columns, self.run):
            raise UnfitError("it reduces along other axes than the kernel does")
        moved = RowKernel(cpu=self.cpu, rows=space[0], columns=space[1], reduces=True, run=space[2])
        moved.results = {
            result: own if self.reduces else own.reshaped(space[:2]) for result, own in self.results.items()
        }
        term = moved.inlined(term.reshaped(space[:2]))
        if len(_passes([term])) > _MOST_PASSES:
            raise UnfitError("each further pass would compute all the earlier terms again")
        (self.rows, self.columns, self.run), self.reduces, self.results = space, True, moved.results
        return term

    @property
    def _reduced_length(self) -> Expr:
        return self.rows if self.run is None else self.rows // self.run * self.columns

    def _is_reduced(self, result: Buffer) -> bool:
        return result.length != self.rows * self.columns

    def _spread(self, view: View) -> View:
        """From one element for each reduction to one for each of its operands."""
        if self.run is None:
            return view.reshaped((self.rows, ONE)).broadcast((self.rows, self.columns))
        outer = self.rows // self.run
        spread = view.reshaped((outer, ONE, self.columns)).broadcast((outer, self.run, self.columns))
        return spread.reshaped((self.rows, self.columns))

    @property
    def _lanes(self) -> int:
        is_wide = self.run is not None and typical(self.columns, 0) >= 16 * self.cpu.lanes
        return self.cpu.lanes * (4 if is_wide else 2)

    @property
    def _block(self) -> tuple[int, int]:
        """The rows and the most columns of one workgroup."""
        return max(WORKGROUP_ELEMENTS // typical(self.columns, 1024), 1), WORKGROUP_ELEMENTS

    def lengthen_rows(self) -> None:
        """Joins rows as far as every load stays dense. Call it after the last fusion."""
        total = self.rows * self.columns
        runs = [size for view in self.views() for size, _ in view.reshaped([total]).axes[0][-1:]]
        for columns in () if self.reduces else (total, *runs):
            with contextlib.suppress(UnfitError):
                space = (total // columns, columns)
                if all(view.reshaped(space).stride(1) in (ZERO, ONE) for view in self.views()):
                    self.results = {result: term.reshaped(space) for result, term in self.results.items()}
                    self.rows, self.columns = space
                    return

    def grid(self) -> Grid:
        if self.run is not None:
            return ceil(self.columns, self._lanes), self.rows // self.run
        return 1 if self.reduces else ceil(self.columns, self._block[1]), ceil(self.rows, self._block[0])

    def write(self, frame: Frame) -> None:
        code, (across, down, _) = frame.code, frame.workgroup
        columns, lanes = code.size(self.columns), self._lanes
        rows, width = self._block if self.run is None else (code.size(self.run), lanes)
        ragged = columns % lanes if isinstance(columns, int) else None
        start: Index = 0
        if self.run is not None or not (self.reduces or (isinstance(columns, int) and columns <= width)):
            start, columns = across * width, lesser(columns - across * width, width)
        if self.run is not None:
            for span in code.spans(start, columns, lanes, ragged=ragged):
                self._down_columns(frame, down * rows, rows, span)
            return
        for row in code.range(down * rows, lesser(down * rows + rows, code.size(self.rows))):
            known = self._along_row(frame, row)
            self._store(Evaluation(frame, row, span=Span(0, 0), known=known), reduced=True)
            for span in code.spans(start, columns, lanes, ragged=ragged) if self._has_full_result else ():
                self._store(Evaluation(frame, row, span=span, known=known), reduced=False)

    def write_rows(self, frame: Frame, rows: Iterable[Index]) -> None:
        """For another kernel, if this one reduces nothing."""
        for row in rows:
            self.finish(frame, row, frame.code.spans(0, frame.code.size(self.columns), self._lanes), {})

    @property
    def _has_full_result(self) -> bool:
        return not all(map(self._is_reduced, self.results))

    def _store(self, evaluate: Evaluation, *, reduced: bool) -> None:
        for result, term in self.results.items():
            if self._is_reduced(result) == reduced:
                evaluate.store(term, self.place(result))

    def _along_row(self, frame: Frame, row: Index) -> dict[Term, Value]:
        code, lanes = frame.code, self._lanes
        known: dict[Term, Value] = {}
        for terms in _passes(list(self.results.values())):
            totals = [_neutral(code, term, lanes, self.columns // lanes) for term in terms]
            for span in code.spans(0, code.size(self.columns), lanes, totals):
                evaluate = Evaluation(frame, row, span=span, known=known)
                for place, term in enumerate(terms):
                    value = span.filled(evaluate.vector(term.operands[0]), lanes, _NEUTRAL[term.op])
                    totals[place] = _combined(term, totals[place], value)
            for term, total in zip(terms, totals, strict=True):
                folded = over_lanes(total, lambda one, other: _combined(term, one, other))  # noqa: B023
                known[term] = _finished(code, term, folded, code.size(self.columns))
        return known

    def _down_columns(self, frame: Frame, first: Index, count: Index, span: Span) -> None:
        code = frame.code
        known: dict[Term, Value] = {}
        for terms in _passes(list(self.results.values())):
            totals = [_neutral(code, term, span.lanes, self.run or ONE) for term in terms]
            for row in code.range(first, first + count, carried=totals):
                evaluate = Evaluation(frame, row, span=span, known=known)
                for place, term in enumerate(terms):
                    totals[place] = _combined(term, totals[place], evaluate.vector(term.operands[0]))
            known |= {
                term: _finished(code, term, total, count) for term, total in zip(terms, totals, strict=True)
            }
        self._store(Evaluation(frame, first, span=span, known=known), reduced=True)
        for row in code.range(first, first + count) if self._has_full_result else ():
            self._store(Evaluation(frame, row, span=span, known=known), reduced=False)


def _passes(roots: Sequence[Term]) -> list[list[Term]]:
    """The reductions, each in the first pass after those that it needs."""
    depth: dict[Term, int] = {}
    passes: dict[int, list[Term]] = {}
    for term in walk(roots):
        depth[term] = max((depth[operand] for operand in term.operands), default=0) + (term.op in REDUCTIONS)
        if term.op in REDUCTIONS:
            passes.setdefault(depth[term], []).append(term)
    return [passes[number] for number in sorted(passes)]


def _neutral(code: KernelCode, term: Term, lanes: int, steps: Expr) -> Value:
    """A mean is taken in float64, so that of equal numbers is that number. A norm magnifies any error in it."""
    is_long = term.op == "sum" and (steps.constant is None or steps.constant > _LONGEST_FLOAT_SUM)
    return code.constant(_NEUTRAL[term.op], DOUBLE if is_long or term.op == "mean" else FLOAT, lanes)


def _combined(term: Term, total: Value, value: Value) -> Value:
    if term.op in ("sum", "mean"):
        return total + value.to(total.element)
    end = below(total, value) if term.op == "least" else above(total, value)
    return end if term.op == "top" else keeping_nan(end, value)


def _finished(code: KernelCode, term: Term, total: Value, count: Index) -> Value:
    """The mean of nothing is 0, as onnxruntime's is."""
    if term.op == "mean":
        total *= 1 / code.number(greater(count, 1)).to(DOUBLE)
    return total.to(FLOAT)
