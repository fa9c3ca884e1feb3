"""Turns proposed periods into families of equal blocks, choosing where in the period to cut."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from passes.clustering import costs
from passes.clustering.dataflow import Dataflow
from passes.clustering.matching import Match, Template
from passes.clustering.periods import Run, runs_in
from passes.clustering.widths import outflow, spans_over
from passes.shapes import ShapeAnalysis

# Of two layers, only what follows the first one's extra nodes is a run. A shorter run is an accident.
_LEAST_SHARE_OF_PERIOD = 0.15
_MOST_PHASES = 24
_MOST_TRIES_PER_PERIOD = 6
# The search stops after this many visits for each node, which keeps it linear on any graph.
_STEPS_PER_NODE = 40
_STEPS_FOR_ANY_GRAPH = 200_000


class Family(NamedTuple):
    """Disjoint, equal blocks. Each lists its nodes in the same order, its root last."""

    blocks: list[list[int]]
    block_cost: float

    def gaps(self) -> int:
        """How many blocks do not directly follow the one before."""
        return sum(b[-1] - a[-1] > 1.1 * len(b) for a, b in itertools.pairwise(self.blocks))

    def is_worth_cutting(self, whole_graph: float) -> bool:
        return costs.is_worth_cutting(self.block_cost, len(self.blocks), self.gaps(), whole_graph)


class FamilySearch:
    def __init__(self, flow: Dataflow, labels: list[int], shapes: ShapeAnalysis, largest: int) -> None:
        self._flow, self._labels, self._shapes, self._largest = flow, labels, shapes, largest
        self._cost_before = [0.0, *itertools.accumulate(flow.costs)]
        self._kernels_before = [0, *itertools.accumulate(cost >= costs.CONTRACTION for cost in flow.costs)]
        self._torn = spans_over(flow.glue, len(labels))
        self._places: dict[int, list[int]] = {}
        for place, label in enumerate(labels):
            self._places.setdefault(label, []).append(place)
        self._steps_left = _STEPS_FOR_ANY_GRAPH + _STEPS_PER_NODE * len(labels)

    def families(self) -> Iterator[Family]:
        """Families, which may overlap one another, from the most promising runs."""
        promising = [(run, size) for run in runs_in(self._labels) if (size := self._block_size(run))]
        in_sequence = sorted((run for run, _ in promising), key=lambda run: run.start)
        promising.sort(key=lambda each: -self._cost(each[0].start, each[0].stop))
        explained: dict[int, set[int]] = {}
        failures: Counter[int] = Counter()
        for run, size in promising:
            if self._steps_left <= 0:
                return
            covered = explained.setdefault(run.period, set())
            if (run.start + run.stop) // 2 in covered or failures[run.period] >= _MOST_TRIES_PER_PERIOD:
                continue
            self._steps_left -= len(promising)
            family = self._family(run, size, _extent(run, in_sequence))
            if family is None:
                failures[run.period] += 1
            else:
                covered.update(*family.blocks)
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

    def _family(self, run: Run, size: int, extent: tuple[int, int]) -> Family | None:
        """The phase is judged by the first and last blocks alone, so an edit between them cannot move it."""
        ranked = []
        for template in self._templates(run, size):
            if template.is_connected and (own := template.match(template.root)) is not None:
                roots = self._places[self._labels[template.root]]
                roots = roots[bisect.bisect_left(roots, extent[0]) : bisect.bisect_right(roots, extent[1])]
                first, last = (
                    next(_equals(template, own, each), [template.root])[-1] for each in (roots, roots[::-1])
                )
                if last - first >= template.size:
                    ranked.append((self._merit(template, run.period, first, last), template, own))
            self._steps_left -= template.steps
        if not ranked:
            return None
        _, template, own = max(ranked, key=lambda each: each[0])
        template.steps = 0
        blocks: list[list[int]] = []
        taken: set[int] = set()
        roots = self._places[self._labels[template.root]]
        spaced = (root for root in roots if not blocks or root - blocks[-1][-1] >= template.size)
        for block in _equals(template, own, spaced):
            if taken.isdisjoint(block):
                blocks.append(block)
                taken.update(block)
        self._steps_left -= template.steps
        return Family(blocks, self._cost(template.first, template.root + 1))

    def _merit(self, template: Template, period: int, first: int, last: int) -> tuple[int, int, int]:
        """Most periods; then flush with one end of the graph; then the smallest epilogue."""
        kernels = self._kernels_before
        own = kernels[template.root + 1] - kernels[template.first]
        before, after = kernels[first + 1] - own, kernels[-1] - kernels[last + 1]
        return round((last - first) / period), -min(before, after), last

    def _templates(self, run: Run, size: int) -> Iterator[Template]:
        """A template for each of the narrowest cuts in two periods at the run's middle."""
        period, count = run.period, len(self._labels)
        middle = min(run.stop, (run.start + run.stop + size) // 2 + period // 2)
        low, high = max(middle - period, size - 1), min(middle + period, count)
        lowest = max(low - size - period // 4, 0)
        self._steps_left -= high - lowest + size
        flowing = outflow(self._flow, lowest, high, size)
        width = {cut: (self._torn[cut], flowing[cut - lowest]) for cut in range(lowest, high)}
        narrowest = min((width[cut] for cut in range(low, middle)), default=(0, 0))
        cuts = [cut for cut in width if width[cut] <= narrowest]
        for root in sorted((cut for cut in cuts if cut >= low), key=lambda c: abs(c - middle))[:_MOST_PHASES]:
            # An edited neighbour may be a few nodes longer or shorter than this block.
            before = min([-1, *cuts], key=lambda cut: abs(root - size - cut))
            if 4 * abs(root - size - before) > period:
                before = root - size
            nodes = [node for node in range(before + 1, root) if not self._is_odd_input(node, before)]
            yield Template(self._flow, self._labels, self._shapes, [*nodes, root])

    def _is_odd_input(self, node: int, before: int) -> bool:
        """Whether a node is one of a kind and needs nothing of its block, like a slice of a stacked cache."""
        return len(self._places[self._labels[node]]) == 1 and all(
            s < before for s in self._flow.sources[node]
        )


def _extent(run: Run, in_sequence: list[Run]) -> tuple[int, int]:
    """Where the roots of one stack of blocks may lie: along a run, and those that resume it after an edit.

    Look-alikes further off, such as a decoder's parts that equal an encoder's layer, get no say.
    """
    period, start, stop = run
    near = [
        (r, 3 * period if r.period == period else period // 2)
        for r in in_sequence
        if 4 * abs(r.period - period) <= period
    ]
    for other, reach in near:
        if other.start <= stop + reach:
            stop = max(stop, other.stop)
    for other, reach in reversed(near):
        if other.stop >= start - reach:
            start = min(start, other.start)
    return start - period - period // 4, stop + period // 4


def _equals(template: Template, own: Match, roots: Iterable[int]) -> Iterator[list[int]]:
    for root in roots:
        if (match := template.match(root)) is not None and match.boundary == own.boundary:
            yield match.nodes
