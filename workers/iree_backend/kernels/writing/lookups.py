"""Terms that read an element at a computed place, and those that such a place is computed from."""

from collections.abc import Sequence
from functools import reduce

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO
from workers.iree_backend.kernels.writing.terms import Term, load, number
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import INT64


class Lookup:
    """Reads `data` for a result of `shape`. Its `moved` axes take computed indices, and the others the result's own.

    All that it makes are views of the data's buffer, so they follow the result through any change of layout.
    """

    def __init__(self, data: View, moved: Sequence[int], shape: Sequence[Expr]) -> None:
        origin = reduce(lambda view, axis: view.sliced(axis, ZERO, ONE), moved, data)
        self._buffer, self._first, self._shape = data.buffer, load(origin.broadcast(shape)), shape
        self._strides = {axis: data.stride(axis) or ZERO for axis in moved}
        self._sizes: dict[Expr, Term] = {}

    def size(self, size: Expr) -> Term:
        if size not in self._sizes:
            is_static, view = size.constant is not None, View(self._buffer, (), size)
            self._sizes[size] = number(size.constant or 0, INT64) if is_static else self._place(view)
        return self._sizes[size]

    def position(self, axis: int) -> Term:
        """Of the result's element, along one axis."""
        line = [size if at == axis else ONE for at, size in enumerate(self._shape)]
        return self._place(View.whole(self._buffer, line))

    def offset(self, axis: int, index: Term) -> Term:
        """Of an index along a moved axis. It must be in range."""
        return index * self.size(self._strides[axis])

    def element(self, offsets: Sequence[Term]) -> Term:
        """It takes one offset for each moved axis."""
        if all(stride == ZERO for stride in self._strides.values()):
            return self._first
        return Term("look_up", self._first.dtype, (self._first, reduce(Term.__add__, offsets)))

    def _place(self, view: View) -> Term:
        return Term("place", INT64, (load(view.broadcast(self._shape)),))
