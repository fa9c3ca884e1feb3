"""A listing with constants, loops and branches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from passes.shapes import Expr
from workers.iree_backend.mlir.elements import INT64, Element
from workers.iree_backend.mlir.listing import Listing, assigned, names_of, types_of
from workers.iree_backend.mlir.sizes import Index, evaluated
from workers.iree_backend.mlir.value import Value, constant, typed


class Block(Listing):
    """`sizes` gives the dynamic dims' values by name, and `index` is the type that they and loops have."""

    def __init__(self, prefix: str = "v", location: str = "", index: Element = INT64) -> None:
        super().__init__(prefix, location)
        self.index = index
        self.sizes: dict[str, Value] = {}

    def constant(self, number: float, element: Element, lanes: int = 0) -> Value:
        return constant(self, number, element, lanes)

    def number(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, self.index)

    def size(self, expression: Expr) -> Index:
        return evaluated(expression, self.sizes)

    def require(self, condition: Value, message: str) -> None:
        """Only the host can refuse a call."""
        self.line(f'cf.assert {condition}, "{message}"')

    def when(self, condition: Value | None) -> AbstractContextManager[None]:
        """With no condition, always."""
        return nullcontext() if condition is None else self.region(f"scf.if {condition}")

    @contextmanager
    def loop(
        self, stop: Index, *, start: Index = 0, step: Index = 1, carried: list[Value] | None = None
    ) -> Iterator[Value]:
        """The body replaces the items of `carried`, which hold the last turn's values afterwards."""
        carried = [] if carried is None else carried
        first, last, stride = map(self.number, (start, stop, step))
        turn = Value(self, self.name(), self.index)
        inside, after = ([replace(each, name=self.name()) for each in carried] for _ in range(2))
        head, types = f"scf.for {turn} = {first} to {last} step {stride}", types_of(typed(*carried))
        if carried:
            pairs = ", ".join(f"{own} = {given}" for own, given in zip(inside, carried, strict=True))
            head = assigned([each.name for each in after], f"{head} iter_args({pairs}) -> ({types})")
        with self.region(f"{head} : {turn.type}"):
            carried[:] = inside
            yield turn
            if carried:
                self.line(f"scf.yield {names_of(typed(*carried))} : {types}")
        carried[:] = after

    def range(
        self, start: Index, stop: Index, step: int = 1, carried: list[Value] | None = None
    ) -> Iterator[Index]:
        """The same loop for Python's `for`, which can leave it out if it is known to have one turn or none."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
        else:
            with self.loop(stop, start=start, step=step, carried=carried) as turn:
                yield turn

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.region("scf.while : () -> ()", is_last=False):
            self.line(f"scf.condition({condition()})")
        with self.region("do"):
            yield
            self.line("scf.yield")
