"""When each tensor is live in one order, and the peak that follows. Linear, so exact at any budget."""

from collections.abc import Sequence
from itertools import accumulate

from passes.analyses.steps import StepGraph


class Liveness:
    """Time is a position in `order`. Tensor `t` is live from `first[t]` to `last[t]`, both included.

    So a step's operands, results and scratch are all live together: nothing is computed in place.
    """

    def __init__(self, flow: StepGraph, order: Sequence[int]) -> None:
        self.order = tuple(order)
        # With no steps there is still one moment, at which the inputs are handed out.
        self.duration = max(len(order), 1)
        time_of = [0] * len(order)
        for time, step in enumerate(order):
            time_of[step] = time

        self.first: list[int] = []
        self.last: list[int] = []
        change = [0] * (self.duration + 1)
        for tensor, size in enumerate(flow.sizes):
            writer, readers = flow.writers[tensor], flow.readers[tensor]
            first = last = 0 if writer is None else time_of[writer]
            if flow.is_output[tensor]:
                last = self.duration - 1
            elif readers:
                last = max(map(time_of.__getitem__, readers))
            self.first.append(first)
            self.last.append(last)
            change[first] += size
            change[last + 1] -= size
        for time, step in enumerate(order):
            change[time] += flow.scratch[step]
            change[time + 1] -= flow.scratch[step]

        live_bytes = list(accumulate(change))
        self.peak_bytes = max(live_bytes)
        self.peak_time = live_bytes.index(self.peak_bytes)

    def live_at_peak(self) -> list[int]:
        return [t for t, first in enumerate(self.first) if first <= self.peak_time <= self.last[t]]
