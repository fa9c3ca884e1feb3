"""Keeps a shard's kernels, and places each new term: at the end of its operands' kernel, or in one of its own."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from farm_runtime.bundle.precision import Precision
from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.cpus import Cpu
from workers.iree_backend.kernels.families.kernel import CpuKernel
from workers.iree_backend.kernels.families.rows import RowKernel
from workers.iree_backend.kernels.writing.terms import Term, load, walk
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View, inverse


@dataclass(frozen=True)
class NarrowedProduct:
    node: str
    rows: Buffer
    """The integers that its input is rounded to."""
    depth: int
    weights: Buffer
    codes: Buffer
    """The same parameter, as the bytes that the bundle stores in its place."""
    axis: int


class KernelPlanner:
    """A term joins only the last kernel that it depends on, weights apart, so the kernels never form a cycle."""

    def __init__(
        self, cpu: Cpu, choices: Mapping[str, str], precision: Precision, projecting: Collection[str]
    ) -> None:
        """`choices` are tuning's, by signature. With `int8`, only the nodes named in `projecting` may be narrowed."""
        self.cpu, self.precision, self.projecting, self._choices = cpu, precision, projecting, choices
        self.narrowed: list[NarrowedProduct] = []
        self.alternatives: dict[str, tuple[str, ...]] = {}
        """What tuning may choose, by signature."""
        self.kernels: list[CpuKernel] = []
        self.node = ""
        """The name of the node that is being placed."""
        self._made: dict[Hashable, tuple[View, ...]] = {}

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
        at_load = term.is_constant
        read = [view.buffer for view in term.views() if at_load or not view.buffer.is_constant]
        level, fused = max((buffer.level for buffer in read), default=-1), None
        if level >= 0 and all(buffer.level < level or not buffer.source for buffer in read):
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
        return self.once("copy", term, shape, lambda: (self.compute(term, shape, order=range(len(shape))),))[
            0
        ]

    def at_load(self, term: Term) -> Term:
        """A term of weights alone is computed once, and only along the axes that it varies along."""
        if not (term.is_constant and term.operands and term.views()):
            return term
        shape = term.views()[0].shape
        kept = [axis for axis in range(len(shape)) if not term.is_even_along(axis)]
        small = [size if axis in kept else ONE for axis, size in enumerate(shape)]
        return load(self.compute(term.corner(kept).reshaped(small), small)).broadcast(shape)

    def once(
        self, what: str, term: Term, shape: Sequence[Expr], make: Callable[[], tuple[View, ...]]
    ) -> tuple[View, ...]:
        """What `make` makes of `term`, which all readers of an equal term share."""
        numbers = {each: number for number, each in enumerate(walk([term]))}
        key = tuple((t.op, t.dtype, t.view, t.number, tuple(map(numbers.get, t.operands))) for t in numbers)
        if (what, key, *shape) not in self._made:
            self._made[what, key, *shape] = make()
        return self._made[what, key, *shape]

    def _result(self, level: int, term: Term, length: Expr) -> Buffer:
        kernel = self.kernels[level]
        is_constant = all(each.is_constant for each in (term, *kernel.operands()))
        result = Buffer(term.dtype, length, level, is_constant, maker=self.node)
        kernel.results[result] = term
        return result


def _order(term: Term, shape: Sequence[Expr], over: Collection[int]) -> Sequence[int]:
    """Reduced axes must be neighbours in it."""
    views = sorted(term.views(), key=lambda view: (view.buffer.source is not None, -view.buffer.level))
    # A slice has gaps, and so no order, but its dense axis had better stay the last.
    slices = (view for view in views if all(stride != ZERO for axis in view.axes for _, stride in axis))
    by_density = (sorted(range(len(shape)), key=lambda axis: view.stride(axis) == ONE) for view in slices)
    for order in (*filter(None, map(View.order, views)), *by_density, range(len(shape))):
        marks = "".join("r" if axis in over else "." for axis in order if shape[axis] != ONE)
        if "." not in marks.strip("."):
            return order
    return sorted(range(len(shape)), key=over.__contains__)
