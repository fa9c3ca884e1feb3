"""Turns proposed periods into families of equal blocks, choosing where in the period to cut."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from passes.clustering import costs
from passes.clustering.dataflow import Dataflow
from passes.clustering.matching import Template
from passes.clustering.periods import Run, runs_in
from passes.clustering.widths import outflow, spans_over
from passes.ops.record.op import PRODUCT_COST
from passes.shapes import ShapeAnalysis

# Of two layers, only what follows the first one's extra nodes is a run. A shorter run is an accident.
_LEAST_SHARE_OF_PERIOD = 0.15
_MOST_PHASES = 32
_MOST_TRIES_PER_PERIOD = 6
# Within a row of this many blocks, runs shorter than their period are not worth a look.
_CONVINCING_ROW = 8
# The search stops after this many visits for each node, which keeps it linear on any graph.
_STEPS_PER_NODE = 30
_STEPS_FOR_ANY_GRAPH = 200_000


class EqualBlocks(NamedTuple):
    """Disjoint, equal blocks. Each lists its nodes in the same order, its root last."""

    blocks: list[list[int]]
    block_cost: float
    phase_merit: tuple[int, int, int]
    rows: frozenset[tuple[int, int]]  # the roots of each two blocks of which one directly follows the other

    def in_a_row(self) -> int:
        return sum((a[-1], b[-1]) in self.rows for a, b in itertools.pairwise(self.blocks))

    def is_fragment(self) -> bool:
        """Whether the blocks look like the common part of larger ones: never in a row, yet close."""
        return not self.in_a_row() and any(
            b[-1] - a[-1] < 1.75 * len(b) for a, b in itertools.pairwise(self.blocks)
        )

    def is_worth_cutting(self, whole_graph: float) -> bool:
        count = len(self.blocks)
        if self.is_fragment():
            return costs.is_worth_cutting(self.block_cost, count, count + 1, math.inf)
        # What lies before, after and between the blocks is compiled too; but many gaps are bound to be alike.
        return costs.is_worth_cutting(
            self.block_cost, count, min(count + 1 - self.in_a_row(), 6), whole_graph
        )


class FamilySearch:
    def __init__(self, flow: Dataflow, labels: list[int], shapes: ShapeAnalysis, largest: int) -> None:
        self._flow, self._labels, self._shapes, self._largest = flow, labels, shapes, largest
        self._cost_before = [0.0, *itertools.accumulate(flow.costs)]
        self._kernels_before = [0, *itertools.accumulate(cost >= PRODUCT_COST for cost in flow.costs)]
        self._torn = spans_over(flow.glue, len(labels))
        self._places: dict[int, list[int]] = {}
        for place, label in enumerate(labels):
            self._places.setdefault(label, []).append(place)
        self._found: dict[tuple[int, int], EqualBlocks] = {}  # by each block's root and size
        self._steps_left = _STEPS_FOR_ANY_GRAPH + _STEPS_PER_NODE * len(labels)

    def families(self) -> Iterator[EqualBlocks]:
        """Families, which may overlap one another, from the most promising runs."""
        promising = [(run, size) for run in runs_in(self._labels) if (size := self._block_size(run))]
        promising.sort(key=lambda each: -self._cost(each[0].start, each[0].stop))
        explained: dict[int, set[int]] = {}
        settled: set[int] = set()
        failures: Counter[int] = Counter()
        for run, size in promising:
            if self._steps_left <= 0:
                return
            if run.stop - run.start < run.period and run.start in settled:
                continue
            covered = explained.setdefault(run.period, set())
            if (run.start + run.stop) // 2 in covered or failures[run.period] >= _MOST_TRIES_PER_PERIOD:
                continue
            family = self._family(run, size)
            if family is None:
                failures[run.period] += 1
            else:
                covered.update(*family.blocks)
                if family.in_a_row() >= _CONVINCING_ROW:
                    settled.update(*family.blocks)
                yield family

    def _cost(self, start: int, stop: int) -> float:
        return round(self._cost_before[stop] - self._cost_before[start], 6)

    def _block_size(self, run: Run) -> int:
        """How many nodes to cut out at a time; 0 if the run is not worth it."""
        block, repeated = self._cost(run.start - run.period, run.start), self._cost(run.start, run.stop)
        if block >= costs.COMPILE_START:
            return run.period if repeated >= _LEAST_SHARE_OF_PERIOD * block else 0
        if repeated < 4 * costs.COMPILE_START:
            return 0
        count = (run.stop - run.start) // run.period + 1
        together = min(costs.blocks_per_cluster(block, count), self._largest // run.period)
        return together * run.period if count >= 3 * together else 0

    def _family(self, run: Run, size: int) -> EqualBlocks | None:
        """The family of the run's best phase."""
        phases = []
        for template in self._templates(run, size):
            known = self._found.get((template.root, template.size))
            if known is None and template.is_connected and self._steps_left > 0:
                blocks = template.copies(self._places[self._labels[template.root]])
                if len(blocks) > 1:
                    cost = self._cost(template.first, template.root + 1)
                    known = EqualBlocks(blocks, cost, self._merit(blocks), frozenset(self._rows(blocks)))
                    self._found.update(((block[-1], template.size), known) for block in blocks)
            self._steps_left -= template.steps
            phases += [known] if known else []
        return max(phases, key=lambda family: (not family.is_fragment(), family.phase_merit), default=None)

    def _rows(self, blocks: list[list[int]]) -> Iterator[tuple[int, int]]:
        """Between two blocks in a row there may be a few nodes, such as a mask, but none on the main path."""
        for (*_, root), block in itertools.pairwise(blocks):
            between = {reader for reader in self._flow.readers[root] if reader < block[-1]}.difference(block)
            if not between and block[-1] - root <= 1.25 * len(block):
                yield root, block[-1]

    def _merit(self, blocks: list[list[int]]) -> tuple[int, int, int]:
        """The most periods; then flush with one end of the graph; then the smallest epilogue.

        Only the ends of the stack count, so an edit between them cannot move the cuts.
        """
        first, last = _longest_stack(blocks)
        kernels = self._kernels_before
        own = sum(kernels[node + 1] - kernels[node] for node in blocks[0])
        before, after = kernels[first + 1] - own, kernels[-1] - kernels[last + 1]
        return round((last - first) / len(blocks[0])), -min(before, after), last

    def _templates(self, run: Run, size: int) -> Iterator[Template]:
        """A template for each of the narrowest cuts in three periods about the run's middle."""
        period, count = run.period, len(self._labels)
        middle = min(run.stop, (run.start + run.stop + size) // 2 + period // 2)
        low, high = max(middle - 2 * period, size - 1), min(middle + period + period // 4 + 1, count)
        lowest = max(low - size - period // 4, 0)
        self._steps_left -= high - lowest + size
        flowing = outflow(self._flow, lowest, high, size)
        width = {cut: (self._torn[cut], flowing[cut - lowest]) for cut in range(lowest, high)}
        one_period = range(max(middle - period, low), middle)
        narrowest = max(min(map(width.__getitem__, one_period), default=(0, 1)), (0, 1))
        cuts = [cut for cut in width if width[cut] <= narrowest]
        roots = sorted((cut for cut in cuts if cut >= low), key=lambda cut: abs(cut - middle))
        # Where small blocks go several at a time, any narrow phase is as good as another.
        for root in roots[: _MOST_PHASES if size == period else 2]:
            # An edited neighbour may be a few nodes longer or shorter than this block.
            starts = [
                (self._labels[cut] != self._labels[root], abs(root - size - cut), cut)
                for cut in (-1, *cuts)
                if 4 * abs(root - size - cut) <= period
            ]
            before = min(starts)[-1] if starts else root - size
            nodes = [node for node in range(before + 1, root) if not self._is_odd_input(node, before)]
            yield Template(self._flow, self._labels, self._shapes, [*nodes, root])

    def _is_odd_input(self, node: int, before: int) -> bool:
        """Whether a node is one of a kind and needs nothing of its block, like a slice of a stacked cache."""
        return len(self._places[self._labels[node]]) == 1 and all(
            s < before for s in self._flow.sources[node]
        )


def _longest_stack(blocks: list[list[int]]) -> tuple[int, int]:
    """The first and last root of the longest row of blocks, which may skip an edited one at times."""
    first, has_skipped = blocks[0][-1], False
    stacks = [(first, first)]
    for before, block in itertools.pairwise(blocks):
        periods = (block[-1] - before[-1]) / len(block)
        skips = 1.9 <= periods <= 2.5
        if skips and has_skipped:
            first = before[-1]
        elif not skips and periods > 1.25:
            first = block[-1]
        has_skipped = skips
        stacks.append((first, block[-1]))
    return max(stacks, key=lambda stack: stack[1] - stack[0])
