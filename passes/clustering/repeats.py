"""Finds the repeated blocks of a graph, by structure alone."""

from collections import Counter
from collections.abc import Hashable

from passes.clustering import costs
from passes.clustering.candidates import Standing
from passes.clustering.dataflow import NONE, Dataflow
from passes.clustering.families import EqualBlocks, FamilySearch
from passes.clustering.periods import labels_of
from passes.shapes import ShapeAnalysis


class Repeats:
    """Disjoint families, chosen by the compile time that they save.

    `turn[i]` is node i's place in a valid order in which each block runs as one, at its root. Keeping that
    order valid is what rules out a cycle among the blocks.
    """

    def __init__(self, flow: Dataflow) -> None:
        self.families: list[list[list[int]]] = []
        self.turn = list(range(len(flow.nodes)))
        self._flow = flow
        self._labels: list[int] = []
        self._claimed: set[int] = set()
        self._followers: dict[int, list[int]] = {}

    def find(self, standings: list[Standing], shapes: ShapeAnalysis, largest: int) -> None:
        self._labels = labels_of(self._flow, standings)
        for node, leader in enumerate(self._flow.leaders):
            if leader != NONE:
                self._followers.setdefault(leader, []).append(node)
        whole = sum(self._flow.costs)
        search = FamilySearch(self._flow, self._labels, shapes, largest)
        found = [f for f in search.families() if f.is_worth_cutting(whole)]
        for family in _best_first(_without_scraps(_best_phases(found))):
            blocks = [block for block in family.blocks if self._is_free(block)]
            if not family.in_a_row() and 4 * len(blocks) < 3 * len(family.blocks):
                continue  # Little is left of it beside a better family.
            if family._replace(blocks=blocks).is_worth_cutting(whole):
                for block in blocks:
                    self._claim(block, block[-1])
                self._add_tails(blocks)
                self.families.append(blocks)

    def _is_free(self, block: list[int]) -> bool:
        inside, root = set(block), block[-1]
        return inside.isdisjoint(self._claimed) and all(
            reader in inside or self.turn[reader] > root
            for node in block
            for reader in self._flow.readers[node]
        )

    def _claim(self, nodes: list[int], root: int) -> None:
        self._claimed.update(nodes)
        for node in nodes:
            self.turn[node] = root

    def _add_tails(self, blocks: list[list[int]]) -> None:
        """Adds what hangs off every block alike without leading to its root, as a KV cache's update may."""
        root_part = len(blocks[0]) - 1
        parts = [{node: part for part, node in enumerate(block)} for block in blocks]
        for part, _ in enumerate(blocks[0]):  # Tails are appended, and so get their own turn.
            if part == root_part or self._claimed.issuperset(self._flow.readers[blocks[0][part]]):
                continue
            offers = [self._tails(block[part], known) for block, known in zip(blocks, parts, strict=True)]
            for form in offers[0]:
                tails = [offer[form] for offer in offers if form in offer]
                if len({tail[-1] for tail in tails}) == len(blocks):
                    for block, known, tail in zip(blocks, parts, tails, strict=True):
                        self._claim(tail, block[root_part])
                        known.update((node, len(block) + i) for i, node in enumerate(tail))
                        block += tail

    def _tails(self, node: int, parts: dict[int, int]) -> dict[Hashable, list[int]]:
        """The free readers of a block's node that could run with the block, each after its followers."""
        flow, root = self._flow, self.turn[node]
        tails: dict[Hashable, list[int]] = {}
        for reader in flow.readers[node]:
            tail = [*self._followers.get(reader, ()), reader]
            if flow.leaders[reader] != NONE or not self._claimed.isdisjoint(tail):
                continue
            outer = {source for each in tail for source in flow.sources[each]}.difference(tail, [NONE])
            if all(self.turn[source] <= root for source in outer):
                form = [(self._labels[each], *(parts.get(s) for s in flow.sources[each])) for each in tail]
                tails.setdefault(tuple(form), tail)
        return tails


def _best_phases(families: list[EqualBlocks]) -> list[EqualBlocks]:
    """Drops each family that overlaps another of the same size, and is cut at a worse place."""
    kept = []
    covered: dict[int, set[int]] = {}
    for family in sorted(families, key=lambda family: family.phase_merit, reverse=True):
        nodes = covered.setdefault(len(family.blocks[0]), set())
        if all(map(nodes.isdisjoint, family.blocks)):
            nodes.update(*family.blocks)
            kept.append(family)
    return kept


def _without_scraps(families: list[EqualBlocks]) -> list[EqualBlocks]:
    """Drops scattered blocks that lie within larger blocks in a row: there they repeat without a cut."""
    within: dict[int, int] = {}
    for family in sorted(filter(EqualBlocks.in_a_row, families), key=lambda family: len(family.blocks[0])):
        within.update((node, len(block)) for block in family.blocks for node in block)
    return [
        family
        for family in families
        if family.in_a_row() or any(within.get(block[-1], 0) <= len(block) for block in family.blocks)
    ]


def _best_first(families: list[EqualBlocks]) -> list[EqualBlocks]:
    """By compile time saved, where a block in a row counts four times: it leaves no odd piece before it.

    A block that is itself a long row of blocks, as in a stack with every eighth layer of another kind,
    waits for those.
    """
    in_a_row = [family.in_a_row() for family in families]
    rooted: dict[int, list[int]] = {}
    for number, family in enumerate(families):
        if 2 * in_a_row[number] >= len(family.blocks):
            for block in family.blocks:
                rooted.setdefault(block[-1], []).append(number)

    def rank(number: int) -> tuple[bool, bool, float]:
        blocks, cost, *_ = families[number]
        held = Counter(part for node in blocks[-1] for part in rooted.get(node, ()))
        waits = any(costs.is_better_in_parts(cost, families[part].block_cost, n) for part, n in held.items())
        return families[number].is_fragment(), waits, -(3 * in_a_row[number] + len(blocks) - 1) * cost

    return [families[number] for number in sorted(range(len(families)), key=rank)]
