"""Names that nothing else in a graph has."""

from collections.abc import Iterable
from typing import Self

import onnx_ir as ir

from passes.graph.edges import all_values


class NamePool:
    """Hands out names that differ from each other and from those already taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._last: dict[str, int] = {}

    @classmethod
    def of_values(cls, main: ir.Graph) -> Self:
        return cls(value.name for value in all_values(main) if value.name)

    @classmethod
    def of_nodes(cls, main: ir.Graph) -> Self:
        return cls(node.name for node in main.all_nodes() if node.name)

    def take(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._last[wish] = self._last.get(wish, 1) + 1
            name = f"{wish}_{self._last[wish]}"
        self._taken.add(name)
        return name
