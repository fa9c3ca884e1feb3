"""What all kernels share: results of so many rows and columns, each a term that later nodes can extend."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.cpus import Cpu
from workers.iree_backend.kernels.writing.evaluation import Evaluation, Frame
from workers.iree_backend.kernels.writing.terms import Term, load, walk
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, lesser
from workers.iree_backend.mlir.vectors import Span

STACK_BYTES = 72 << 10
"""The most scratch in a kernel. The stock runtime's threads have stacks of 128 KiB."""
WORKGROUP_ELEMENTS = 1 << 13
"""Of elementwise work: a few microseconds."""
_MOST_TERMS = 120
_MOST_BUFFERS = 32
"""IREE's runtime binds no more to one dispatch."""

Grid = tuple[Expr | int, ...]


@dataclass(eq=False, kw_only=True)
class CpuKernel:
    family: ClassVar[str]

    cpu: Cpu
    rows: Expr
    columns: Expr
    results: dict[Buffer, Term] = field(default_factory=dict)
    """Each in row-major order. Only those that something reads are kept and written."""
    nodes: list[str] = field(default_factory=list)
    signature: str = ""
    """Under which tuning knows it, if it can be tuned."""
    maker: "CpuKernel | None" = None
    """A kernel whose result this one computes piece by piece as it needs it, so that it never leaves the cache."""

    def with_maker(self, makers: Mapping[Buffer, "CpuKernel"]) -> "CpuKernel":
        """As one kernel with one of `makers`, which are given by their only results, if that pays."""
        return self

    def grid(self) -> Grid:
        """How many workgroups it has along each of up to three axes."""
        raise NotImplementedError

    def write(self, frame: Frame) -> None:
        raise NotImplementedError

    def operands(self) -> Sequence[Term]:
        """What it reads besides the loads in its results."""
        return ()

    def sizes(self) -> Iterator[Expr]:
        """All that its code may need to compute."""
        yield from (self.rows, self.columns, *(Expr.of(count) for count in self.grid()))
        yield from (term.size for term in walk(self.results.values()))
        for view in self.views():
            yield view.offset
            yield from (number for axis in view.axes for run in axis for number in run)

    def successions(self) -> dict[Buffer, Buffer]:
        """Results that may lie in an operand's memory, if the caller gives that up."""
        return {}

    def views(self) -> list[View]:
        return [term.view for term in walk([*self.operands(), *self.results.values()]) if term.view]

    def fused(self, term: Term, shape: Sequence[Expr], axes: range) -> Term:
        """`term`, whose axes are in memory order, as this kernel would compute it. It reduces over `axes`."""
        if axes or product(shape) != self.rows * self.columns:
            raise UnfitError("it has another shape than the kernel's results")
        return self.inlined(term.reshaped((self.rows, self.columns)))

    def inlined(self, term: Term) -> Term:
        """Takes from registers what `term` would load from this kernel's own results."""

        def leaf(own: Term) -> Term:
            assert own.view is not None
            if own.view.buffer not in self.results:
                return own
            if own.view != self.place(own.view.buffer):
                raise UnfitError("it reads other elements than the one that it makes")
            return self.results[own.view.buffer]

        inlined = term.rewritten(leaf)
        self.require_room(inlined)
        return inlined

    def require_room(self, result: Term) -> None:
        buffers = {view.buffer for view in (*self.views(), *result.views())}
        if (
            sum(1 for _ in walk([result])) > _MOST_TERMS
            or len(buffers | self.results.keys()) >= _MOST_BUFFERS
        ):
            raise UnfitError("the kernel is long enough")

    def place(self, result: Buffer) -> View:
        return View.whole(result, (self.rows, self.columns))

    def finish(self, frame: Frame, row: Index, spans: Iterable[Span], sums: dict[Term, Pointer]) -> None:
        """Computes and stores the results of one row, given where the row's sums would start."""
        for span in spans:
            known = {term: (start + span.start).load(span.lanes) for term, start in sums.items()}
            self.store(Evaluation(frame, row, span=span, known=known))

    def store(self, evaluate: Evaluation) -> None:
        for result, term in self.results.items():
            evaluate.store(term, self.place(result))


class Sealed(CpuKernel):
    """It stores its results itself, so no later node joins it, and it makes all of them or none."""

    def fused(self, term: Term, shape: Sequence[Expr], axes: range) -> Term:
        raise UnfitError("the kernel has no place for further terms")


class InRowBlocks(CpuKernel):
    """A workgroup takes a few whole rows."""

    @property
    def _block(self) -> int:
        return max(WORKGROUP_ELEMENTS // typical(self.columns), 1)

    def grid(self) -> Grid:
        return (ceil(self.rows, self._block),)

    def own_rows(self, frame: Frame) -> Iterator[Index]:
        first = frame.workgroup[0] * self._block
        return frame.code.range(first, lesser(first + self._block, frame.code.size(self.rows)))


def ceil(size: Expr, by: int) -> Expr:
    return (size + (by - 1)) // by


def loads(*views: View) -> list[Term]:
    return [load(view) for view in views]


def typical(size: Expr, guess: int = 128) -> int:
    """What to choose tiles for."""
    return size.constant or guess
