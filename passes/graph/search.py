"""The one depth-first search. It does not recurse, since graphs are deep."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def sources_first(
    roots: Iterable[T],
    sources: Callable[[T], Iterable[T]],
    on_cycle: Callable[[list[T]], object] | None = None,
) -> Iterator[T]:
    """Yields each root and all that it depends on, once, after its `sources`, which are taken in their order.

    An edge that closes a cycle is skipped, after `on_cycle` has been given the cycle: each item is a source
    of the next, and the first is also the last.
    """
    is_done: dict[T, bool] = {}
    path: list[T] = []
    pending = [iter(roots)]
    while True:
        for item in pending[-1]:
            if item not in is_done:
                is_done[item] = False
                path.append(item)
                pending.append(iter(sources(item)))
                break
            if on_cycle and not is_done[item]:
                on_cycle([item, *reversed(path[path.index(item) :])])
        else:
            if not path:
                return
            pending.pop()
            is_done[path[-1]] = True
            yield path.pop()
