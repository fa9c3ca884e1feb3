"""Splits a cluster that is too large into even pieces, at narrow places."""

import math

from passes.clustering.dataflow import NONE, Dataflow
from passes.clustering.growing import is_counted
from passes.clustering.widths import spans_over

# Pieces aim at this share of the limit, and a cut may stray this far from its aim to find a narrow place.
_FILL = 0.8
_LEEWAY = 0.3


def split(flow: Dataflow, glued_to: dict[int, int], nodes: list[int], largest: int) -> list[list[int]]:
    """Consecutive pieces of `nodes`, so never cyclic. `glued_to` has each node's last glued reader."""
    counted = [place for place, node in enumerate(nodes) if is_counted(flow, node)]
    if len(counted) <= largest:
        return [nodes]
    places = {node: place for place, node in enumerate(nodes)}
    last_reads = (max(places.get(r, NONE) for r in (node, *flow.readers[node])) for node in nodes)
    crossing = spans_over(enumerate(last_reads), len(nodes))
    torn = spans_over(enumerate(places.get(glued_to.get(node, NONE), NONE) for node in nodes), len(nodes))

    cuts = [0]
    done = 0
    while (left := len(counted) - done) > largest:
        aim = left / math.ceil(left / max(_FILL * largest, 1))
        least = max(round(aim * (1 - _LEEWAY)), 1)
        most = max(min(round(aim * (1 + _LEEWAY)), largest), least)
        *_, size = min(
            (torn[counted[done + size - 1]], crossing[counted[done + size - 1]], abs(size - aim), size)
            for size in range(least, most + 1)
        )
        done += size
        cuts.append(counted[done - 1] + 1)
    return [nodes[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(nodes)], strict=True)]
