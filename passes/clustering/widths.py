"""How much it costs to cut the node order at each place. Cut i lies just after node i."""

import itertools
from collections.abc import Iterable

from passes.clustering.dataflow import Dataflow


def spans_over(spans: Iterable[tuple[int, int]], count: int) -> list[int]:
    """For each of `count` cuts, how many spans `(first, stop)` hold it."""
    steps = [0] * (count + 1)
    for first, stop in spans:
        first, stop = max(first, 0), min(stop, count)
        if first < stop:
            steps[first] += 1
            steps[stop] -= 1
    return list(itertools.accumulate(steps[:-1]))


def outflow(flow: Dataflow, start: int, stop: int, reach: int) -> list[int]:
    """For each cut from `start` up to `stop`, how many of the `reach` nodes before it are read after it.

    Masks and tables that reach every layer come from further back, and so favour no cut.
    """
    spans = (
        (node - start, min(flow.readers[node][-1], node + reach) - start)
        for node in range(max(start - reach, 0), stop)
        if flow.readers[node]
    )
    return spans_over(spans, stop - start)
