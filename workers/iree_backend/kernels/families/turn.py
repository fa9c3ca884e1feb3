"""Where the tokens of one call of a decoder stand in its cache, as GroupQueryAttention reads its lengths."""

from dataclasses import dataclass

from passes.shapes import Expr
from passes.symbolic.expr import extremum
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
    window: int | None
    """Set if the cache slides. Places then count from the sequence's start, and not from the cache's."""

    @property
    def sizes(self) -> tuple[Expr, ...]:
        return self.new, self.total, self.room

    def is_first(self, frame: Frame) -> Value:
        return frame.code.number(frame.code.size(self.new)).equals(frame.code.size(self.total))

    def bounds(self, frame: Frame, batch: Index) -> tuple[Index, Index]:
        """The place of the first new token, and how many places hold tokens and not padding."""
        code = frame.code
        least = 0 if self.window is None else code.size(self.new)
        end = lesser(greater(self._asked_end(frame, batch), least), self._limit(frame))
        return self.is_first(frame).choose(0, greater(end - code.size(self.new), 0)), end

    def has_place(self, frame: Frame, batch: Index) -> Value:
        """If not, the call will be refused, and must leave the tokens in a bound cache as they are."""
        code, end = frame.code, self._asked_end(frame, batch)
        is_inside = (end >= code.size(self.new)) & (end <= self._limit(frame))
        return self.is_first(frame) | is_inside if self.window is None else is_inside

    def dropped(self, frame: Frame, count: Index) -> Index:
        """The place of the cache's first row, after so many tokens. A full one drops all but the window at once."""
        if self.window is None:
            return 0
        run = frame.code.size(self.room) - (self.window - 1)
        return greater(count - self.window, 0) // run * run

    def is_step(self, frame: Frame) -> Value:
        return frame.code.number(frame.code.size(self.new)).equals(1)

    @property
    def staged_room(self) -> Expr:
        """Several new tokens may push out of a sliding cache what the first of them sees, so they get a longer copy."""
        return self.room + self.new * extremum("min", [self.new - 1, 1])

    def _limit(self, frame: Frame) -> Index:
        return frame.code.size(self.room if self.window is None else self.total)

    def _asked_end(self, frame: Frame, batch: Index) -> Value:
        return frame.element(self.lasts, batch).to(INT64) + 1
