"""Merges vertices of an acyclic graph without ever making a cycle.

A topological order is kept up to date, after Pearce and Kelly, "A dynamic topological sort algorithm for
directed acyclic graphs" (2006), so a merge searches only between the ranks of its two ends.
"""

from collections.abc import Iterable

# Each attempt earns this many steps, and what it leaves is saved for the hard ones. A search that runs
# out refuses its merge, which is always safe, and so the total stays linear.
_STEPS_PER_ATTEMPT = 12
_STEPS_AT_FIRST = 100_000


class Contraction:
    """Vertices are `0..count-1`, and every edge goes from a lower to a higher one."""

    def __init__(self, count: int, edges: Iterable[tuple[int, int]]) -> None:
        self._parent = list(range(count))
        self._rank = list(range(count))
        self.successors: list[set[int]] = [set() for _ in range(count)]
        self.predecessors: list[set[int]] = [set() for _ in range(count)]
        self._steps_left = _STEPS_AT_FIRST
        for source, target in edges:
            self.successors[source].add(target)
            self.predecessors[target].add(source)

    def find(self, vertex: int) -> int:
        """The vertex that stands for all those merged with this one."""
        parent = self._parent
        while parent[vertex] != vertex:
            parent[vertex] = vertex = parent[parent[vertex]]
        return vertex

    def in_order(self) -> list[int]:
        """The vertices that remain, in a topological order."""
        return sorted((v for v, parent in enumerate(self._parent) if v == parent), key=self._rank.__getitem__)

    def contract(self, source: int, target: int) -> int | None:
        """Merges the ends of an edge and returns the survivor; None if another path may join them."""
        self._steps_left += _STEPS_PER_ATTEMPT
        rank = self._make_adjacent(source, target)
        if rank is None:
            return None
        kept, gone = (source, target) if self._degree(source) >= self._degree(target) else (target, source)
        self.successors[source].remove(target)
        self.predecessors[target].remove(source)
        for outward, inward in ((self.successors, self.predecessors), (self.predecessors, self.successors)):
            for neighbour in outward[gone]:
                inward[neighbour].remove(gone)
                inward[neighbour].add(kept)
            outward[kept] |= outward[gone]
            outward[gone].clear()
        self._parent[gone] = kept
        self._rank[kept] = rank
        return kept

    def _degree(self, vertex: int) -> int:
        return len(self.successors[vertex]) + len(self.predecessors[vertex])

    def _make_adjacent(self, source: int, target: int) -> int | None:
        """Reorders what lies between the two, and returns a rank that is valid for both."""
        rank = self._rank
        searches = [(source, target, self.successors), (target, source, self.predecessors)]
        if len(self.successors[source]) > len(self.predecessors[target]):
            searches.reverse()
        reached = {}
        for start, goal, edges in searches:
            between = self._between(start, goal, edges)
            if between is None:
                return None
            if not between:
                return rank[goal]
            reached[start] = sorted(between, key=rank.__getitem__)
        moved = [*reached[target], source, target, *reached[source]]
        for vertex, new in zip(moved, sorted(rank[vertex] for vertex in moved), strict=True):
            rank[vertex] = new
        return rank[source]

    def _between(self, start: int, goal: int, edges: list[set[int]]) -> list[int] | None:
        """What `start` reaches between its rank and the goal's; None if any of that leads to the goal."""
        rank = self._rank
        low, high = sorted((rank[start], rank[goal]))
        seen = {start}
        found = [start]
        for vertex in found:
            neighbours = edges[vertex]
            if (vertex != start and goal in neighbours) or len(neighbours) > self._steps_left:
                return None
            self._steps_left -= len(neighbours)
            for neighbour in neighbours:
                if low < rank[neighbour] < high and neighbour not in seen:
                    seen.add(neighbour)
                    found.append(neighbour)
        return found[1:]
