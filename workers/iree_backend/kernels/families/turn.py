"""Where the tokens of one call of a decoder stand in its cache, as GroupQueryAttention reads its lengths."""

from dataclasses import dataclass

from passes.shapes import Expr
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.mlir.elements import INT64
from workers.iree_backend.mlir.sizes import Index, greater, lesser
from workers.iree_backend.mlir.value import Value


@dataclass(frozen=True)
class Turn:
    new: Expr
    total: Expr
    room: Expr
    """The length of the present cache."""
    lasts: Term
    """For each batch, the place of its last token. It is data, so it is clamped before it makes an address."""

    @property
    def sizes(self) -> tuple[Expr, ...]:
        return self.new, self.total, self.room

    def is_first(self, frame: Frame) -> Value:
        return frame.code.number(frame.code.size(self.new)).equals(frame.code.size(self.total))

    def bounds(self, frame: Frame, batch: Index) -> tuple[Index, Index]:
        """The place of the first new token, and how many places hold tokens and not padding."""
        code = frame.code
        end = lesser(greater(self._asked_end(frame, batch), 0), code.size(self.room))
        return self.is_first(frame).choose(0, greater(end - code.size(self.new), 0)), end

    def has_place(self, frame: Frame, batch: Index) -> Value:
        """If not, the call will be refused, and must leave the tokens in a bound cache as they are."""
        code, end = frame.code, self._asked_end(frame, batch)
        is_inside = (end >= code.size(self.new)) & (end <= code.size(self.room))
        return self.is_first(frame) | is_inside

    def _asked_end(self, frame: Frame, batch: Index) -> Value:
        return frame.element(self.lasts, batch).to(INT64) + 1
