"""Finds a stretch of the node order again elsewhere, by following edges rather than the order.

So a first layer matches although the mask and the rotary tables are computed in its midst.
"""

from collections.abc import Hashable
from typing import NamedTuple

from passes.clustering.dataflow import NONE, Dataflow
from passes.graph.edges import constant_of
from passes.shapes import Facts, ShapeAnalysis


class _Match(NamedTuple):
    """`nodes[i]` plays the part of the template's node i. Equal boundaries promise equal shards."""

    nodes: list[int]
    boundary: Hashable


class Template:
    """Some nodes in ascending order. It can match only if all of them lead to the last, its root."""

    def __init__(self, flow: Dataflow, labels: list[int], shapes: ShapeAnalysis, nodes: list[int]) -> None:
        self._flow, self._labels, self._shapes = flow, labels, shapes
        self._wanted = [labels[node] for node in nodes]
        self._inner_edges: list[tuple[int, int, int]] = []
        self._inputs: list[tuple[int, int]] = []
        parts = {node: part for part, node in enumerate(nodes)}
        for node in reversed(nodes):
            for slot, source in enumerate(flow.sources[node]):
                if source in parts:
                    self._inner_edges.append((parts[node], slot, parts[source]))
                elif source != NONE or constant_of(flow.reads[node][slot]) is None:
                    self._inputs.append((parts[node], slot))
        self.first, self.root, self.size = nodes[0], nodes[-1], len(nodes)
        self.is_connected = len({source for _, _, source in self._inner_edges}) == self.size - 1
        self.steps = self.size
        """The work done so far, in nodes visited."""

    def copies(self, roots: list[int]) -> list[list[int]]:
        """The disjoint blocks that end at any of `roots` and equal the template, boundary and all."""
        own = self._match(self.root)
        if own is None:
            return []
        blocks: list[list[int]] = []
        taken: set[int] = set()
        for root in roots:
            if blocks and root - blocks[-1][-1] < self.size:
                continue
            match = self._match(root)
            if match and match.boundary == own.boundary and taken.isdisjoint(match.nodes):
                blocks.append(match.nodes)
                taken.update(match.nodes)
        return blocks

    def _match(self, root: int) -> _Match | None:
        nodes = self._follow_edges(root)
        if nodes is None:
            return None
        flow, inside = self._flow, set(nodes)
        if len(inside) < self.size or any(flow.sources[nodes[i]][slot] in inside for i, slot in self._inputs):
            return None
        exported = []
        for i, node in enumerate(nodes[:-1]):
            if not inside.issuperset(flow.readers[node]):
                # An early reader may lead back into the block, which could then not run as one piece.
                if any(reader < root and reader not in inside for reader in flow.readers[node]):
                    return None
                exported.append(i)
        read = [flow.reads[nodes[i]][slot] for i, slot in self._inputs]
        inputs = {value: i for i, value in enumerate(dict.fromkeys(read))}
        facts = tuple(each if isinstance(each, Facts) else None for each in self._shapes.facts(list(inputs)))
        return _Match(nodes, (tuple(exported), tuple(inputs[value] for value in read), facts))

    def _follow_edges(self, root: int) -> list[int] | None:
        sources, labels, wanted = self._flow.sources, self._labels, self._wanted
        found = {self.size - 1: root}
        for reader, slot, part in self._inner_edges:
            source = sources[found[reader]][slot]
            if source == NONE or labels[source] != wanted[part] or found.setdefault(part, source) != source:
                self.steps += len(found)
                return None
        self.steps += self.size
        return [found[part] for part in range(self.size)]
