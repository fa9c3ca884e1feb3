"""Choose an order of steps with a low peak: the best of three heuristics and the order as given."""

import heapq
from collections.abc import Callable, Iterator, Sequence

from passes.analyses.budget import Budget
from passes.analyses.liveness import Liveness
from passes.analyses.reachability import Reachability
from passes.analyses.steps import StepGraph
from passes.graph.search import sources_first


def schedule(flow: StepGraph, reachability: Reachability, budget: Budget) -> Liveness:
    """The order with the lowest peak. The order as given wins ties, and is the answer when capped."""
    heuristics: tuple[Callable[[], Sequence[int]], ...] = (
        lambda: list_order(flow),
        lambda: depth_first_order(flow, reachability),
        lambda: post_order(flow),
    )
    cost_of_an_order = len(flow) + flow.edges
    best = given = Liveness(flow, range(len(flow)))
    budget.deduct(cost_of_an_order)
    for heuristic in heuristics:
        if is_proven_minimal(flow, best, reachability):
            break
        if not budget.deduct(cost_of_an_order):
            return given
        candidate = Liveness(flow, heuristic())
        if candidate.peak_bytes < best.peak_bytes:
            best = candidate
    return best


def is_proven_minimal(flow: StepGraph, liveness: Liveness, reachability: Reachability) -> bool:
    """Whether all that is live at the peak is live at that step in every order, so that none does better."""
    if not liveness.order:
        return True
    peak_step = liveness.order[liveness.peak_time]
    reaches = reachability.is_known_to_reach

    def always_live(tensor: int) -> bool:
        writer, readers = flow.writers[tensor], flow.readers[tensor]
        if flow.sizes[tensor] == 0 or writer == peak_step or peak_step in readers:
            return True
        written_before = writer is None or reaches(writer, peak_step)
        return written_before and (flow.is_output[tensor] or any(reaches(peak_step, r) for r in readers))

    return all(map(always_live, liveness.live_at_peak()))


def list_order(flow: StepGraph) -> list[int]:
    """Of the steps that are ready, always run the one that leaves the fewest bytes live."""
    readers_left = [len(readers) for readers in flow.readers]
    producers_left = [len(producers) for producers in flow.producers]
    growth = [0] * len(flow)
    for writer, readers, size, is_output in zip(
        flow.writers, flow.readers, flow.sizes, flow.is_output, strict=True
    ):
        if writer is not None and (readers or is_output):
            growth[writer] += size
        if len(readers) == 1 and not is_output:
            growth[readers[0]] -= size

    ready = [(growth[step], step) for step, left in enumerate(producers_left) if not left]
    heapq.heapify(ready)
    done = [False] * len(flow)
    order = []
    while ready:
        # Growth only falls, so a step's newest entry comes out first and the stale ones find it done.
        _, step = heapq.heappop(ready)
        if done[step]:
            continue
        done[step] = True
        order.append(step)
        for read in flow.reads[step]:
            readers_left[read] -= 1
            if readers_left[read] == 1 and not flow.is_output[read]:
                last_reader = next(reader for reader in flow.readers[read] if not done[reader])
                growth[last_reader] -= flow.sizes[read]
                if not producers_left[last_reader]:
                    heapq.heappush(ready, (growth[last_reader], last_reader))
        for consumer in flow.consumers[step]:
            producers_left[consumer] -= 1
            if not producers_left[consumer]:
                heapq.heappush(ready, (growth[consumer], consumer))
    return order


def depth_first_order(flow: StepGraph, reachability: Reachability) -> list[int]:
    """Compute the operand with the most work behind it first, so that no other waits through that work."""
    lightness = [-reachability.ancestors_at_most(step) for step in range(len(flow))]
    return _operands_first(flow, lambda steps: iter(sorted(steps, key=lightness.__getitem__)))


def post_order(flow: StepGraph) -> list[int]:
    """Compute each step's operands from left to right, just before it."""
    return _operands_first(flow, iter)


def _operands_first(flow: StepGraph, in_turn: Callable[[Sequence[int]], Iterator[int]]) -> list[int]:
    sinks = [step for step, consumers in enumerate(flow.consumers) if not consumers]
    return list(sources_first(in_turn(sinks), lambda step: in_turn(flow.producers[step])))
