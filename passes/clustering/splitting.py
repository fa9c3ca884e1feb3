"""Splits a cluster where it routes, and into even pieces if it is too large or too slow to compile."""

import itertools
import math
from collections.abc import Iterator

from passes.clustering import costs
from passes.clustering.dataflow import NONE, Dataflow
from passes.clustering.growing import is_counted
from passes.clustering.widths import spans_over
from passes.graph.edges import constant_of
from passes.ops import Trait, record_of
from passes.ops.record.op import PRODUCT_COST
from passes.shards.encoding import plain_attributes

# Pieces aim at this share of the limit, and a cut may stray this far from its aim to find a narrow place.
_FILL = 0.8
_LEEWAY = 0.3
_PER_CROSSING = 0.03
"""Halves may differ by this share of the work to have one result fewer cross their cut."""


def at_routers(flow: Dataflow, nodes: list[int]) -> list[list[int]]:
    """Makes each mixture of experts a piece of its own, and starts one at any TopK that may choose for it.

    Right code may round a near tie of scores the other way, and then takes another expert. With the scores as
    a shard's input, its check has the same on both sides, and need make no allowance for that.
    """
    mixtures = {node for node in nodes if record_of(flow.nodes[node]).has(Trait.ROUTES)}
    if not mixtures:
        return [nodes]
    starts = mixtures | {after for node, after in itertools.pairwise(nodes) if node in mixtures}
    starts |= {node for node in nodes if flow.nodes[node].op_type == "TopK" and node < max(mixtures)}
    numbers = dict(zip(nodes, itertools.accumulate(node in starts for node in nodes), strict=True))
    pieces: dict[int, list[int]] = {}
    for node in nodes:
        pieces.setdefault(numbers.get(flow.leaders[node], numbers[node]), []).append(node)
    return [pieces[number] for number in sorted(pieces)]


def split(flow: Dataflow, glued_to: dict[int, int], nodes: list[int], largest: int) -> list[list[int]]:
    """Consecutive pieces of `nodes`, so never cyclic. `glued_to` has each node's last glued reader."""
    counted = [place for place, node in enumerate(nodes) if is_counted(flow, node)]
    if len(counted) <= largest:
        return [nodes]
    widths = _widths(flow, glued_to, nodes)
    cuts = [0]
    done = 0
    while (left := len(counted) - done) > largest:
        aim = left / math.ceil(left / max(_FILL * largest, 1))
        least = max(round(aim * (1 - _LEEWAY)), 1)
        most = max(min(round(aim * (1 + _LEEWAY)), largest), least)
        *_, size = min(
            (widths[counted[done + size - 1]], abs(size - aim), size) for size in range(least, most + 1)
        )
        done += size
        cuts.append(counted[done - 1] + 1)
    return [nodes[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(nodes)], strict=True)]


def halve(flow: Dataflow, glued_to: dict[int, int], nodes: list[int]) -> list[list[int]]:
    """Halves `nodes` until no piece is slow to compile. The count is even, as that of most machines' cores is."""
    if sum(flow.costs[node] >= PRODUCT_COST for node in nodes) <= costs.MOST_CONTRACTIONS:
        return [nodes]
    before = list(itertools.accumulate(_kernel_work(flow, nodes)))
    after = [0, *itertools.accumulate(_kernel_work(flow, nodes[::-1]))][-2::-1]
    total, widths = before[-1], _widths(flow, glued_to, nodes)
    *_, last = min(
        (torn, abs(left - right) + _PER_CROSSING * total * crossing, place)
        for place, ((torn, crossing), left, right) in enumerate(zip(widths, before, after, strict=True))
        if abs(left - right) <= _LEEWAY * total
    )
    return [*halve(flow, glued_to, nodes[: last + 1]), *halve(flow, glued_to, nodes[last + 1 :])]


def _kernel_work(flow: Dataflow, nodes: list[int]) -> Iterator[int]:
    """Products with like weights are likely to be one kernel, whose code IREE generates once."""
    seen = set()
    for node in nodes:
        if flow.costs[node] < PRODUCT_COST:
            yield 0
            continue
        weights = tuple(each.shape.dims for each in map(constant_of, flow.reads[node]) if each is not None)
        kernel = (flow.nodes[node].op_type, plain_attributes(flow.nodes[node]), weights)
        yield 1 if kernel in seen else costs.NEW_KERNEL
        seen.add(kernel)


def _widths(flow: Dataflow, glued_to: dict[int, int], nodes: list[int]) -> list[tuple[int, int]]:
    """For the cut after each node: how many glued pairs it would part, and how many results would cross it."""
    places = {node: place for place, node in enumerate(nodes)}
    last_reads = (max(places.get(r, NONE) for r in (node, *flow.readers[node])) for node in nodes)
    glued = (places.get(glued_to.get(node, NONE), NONE) for node in nodes)
    torn, crossing = (spans_over(enumerate(ends), len(nodes)) for ends in (glued, last_reads))
    return list(zip(torn, crossing, strict=True))
