"""Keeps a shard's kernels, and places each new term: at the end of its operands' kernel, or in one of its own."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from passes.shapes import Expr
from passes.symbolic.expr import ONE, product
from workers.iree_backend.kernels.cpus import Cpu
from workers.iree_backend.kernels.families.kernel import CpuKernel
from workers.iree_backend.kernels.families.rows import RowKernel
from workers.iree_backend.kernels.writing.terms import Term, walk
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View, inverse


class KernelPlanner:
    """A term joins only the last kernel that it depends on, so the kernels can always run in the order of making."""

    def __init__(self, cpu: Cpu, choices: Mapping[str, str], *, narrows: bool) -> None:
        """`choices` are tuning's, by signature. If it `narrows`, float products may take bfloat16 operands."""
        self.cpu, self.narrows, self._choices = cpu, narrows, choices
        self.alternatives: dict[str, tuple[str, ...]] = {}
        """What tuning may choose, by signature."""
        self.kernels: list[CpuKernel] = []
        self.node = ""
        """The name of the node that is being placed."""
        self._copies: dict[Hashable, View] = {}

    @contextlib.contextmanager
    def tunable(self, signature: str, alternatives: Sequence[str]) -> Iterator[str]:
        """Yields tuning's choice, or "". The kernels that the block adds are those that the choice affects."""
        first, self.alternatives[signature] = len(self.kernels), tuple(alternatives)
        yield self._choices.get(signature, "")
        for kernel in self.kernels[first:]:
            kernel.signature = "" if isinstance(kernel, RowKernel) else signature

    def add(self, kernel: CpuKernel, first: Term, shape: Sequence[Expr]) -> View:
        """Returns its first result."""
        kernel.require_room(first)
        self.kernels.append(kernel)
        return View.whole(self._result(len(self.kernels) - 1, first, product(shape)), shape)

    def further(self, term: Term, shape: Sequence[Expr]) -> View:
        """Another result of the kernel that was added last."""
        return View.whole(self._result(len(self.kernels) - 1, term, product(shape)), shape)

    def compute(
        self,
        term: Term,
        shape: Sequence[Expr],
        over: Collection[int] = (),
        *,
        collapses: bool = False,
        order: Sequence[int] | None = None,
    ) -> View:
        """`term` reduces `over` those axes, and if it `collapses`, its result has one element along each.

        The result lies in memory in `order`, or else as the term's latest operand does.
        """
        order = order or _order(term, shape, over)
        axes = [axis for axis in order if shape[axis] != ONE]
        places = [place for place, axis in enumerate(axes) if axis in over]
        if over and not places:
            raise UnfitError("it reduces one element")
        physical, reduced = (
            [shape[axis] for axis in axes],
            range(places[0], places[-1] + 1) if over else range(0),
        )
        term = term.transposed(order).reshaped(physical)
        kept = [ONE if collapses and axis in over else shape[axis] for axis in order]
        level = max((view.buffer.level for view in term.views()), default=-1)
        fused = None
        if level >= 0 and all(view.buffer.level < level or not view.buffer.source for view in term.views()):
            with contextlib.suppress(UnfitError):
                fused = self.kernels[level].fused(term, physical, reduced)
        if fused is None:
            kernel = RowKernel(cpu=self.cpu, rows=product(physical[:-1]), columns=product(physical[-1:]))
            fused, level = kernel.fused(term, physical, reduced), len(self.kernels)
            self.kernels.append(kernel)
        return View.whole(self._result(level, fused, product(kept)), kept).transposed(inverse(order))

    def in_memory(
        self, term: Term, shape: Sequence[Expr], *, strided: bool = False, own: bool = False
    ) -> View:
        """Where a kernel can read `term`: dense along its last axis, unless any one stride will do.

        A buffer of the kernel's `own` may be read a few bytes past its end.
        """
        view = term.view
        if view and not own and (view.is_dense_along(-1) or (strided and view.stride(-1) is not None)):
            return view
        numbers = {each: number for number, each in enumerate(walk([term]))}
        key = tuple((t.op, t.dtype, t.view, t.number, tuple(map(numbers.get, t.operands))) for t in numbers)
        if (key, *shape) not in self._copies:
            self._copies[key, *shape] = self.compute(term, shape, order=range(len(shape)))
        return self._copies[key, *shape]

    def _result(self, level: int, term: Term, length: Expr) -> Buffer:
        kernel = self.kernels[level]
        is_constant = all(each.is_constant for each in (term, *kernel.operands()))
        result = Buffer(term.dtype, length, level, is_constant, maker=self.node)
        kernel.results[result] = term
        return result


def _order(term: Term, shape: Sequence[Expr], over: Collection[int]) -> Sequence[int]:
    """Reduced axes must be neighbours in it."""
    views = sorted(term.views(), key=lambda view: (view.buffer.source is not None, -view.buffer.level))
    for order in (*filter(None, map(View.order, views)), range(len(shape))):
        marks = "".join("r" if axis in over else "." for axis in order if shape[axis] != ONE)
        if "." not in marks.strip("."):
            return order
    return sorted(range(len(shape)), key=over.__contains__)
