"""Choose an order of steps with a low peak: the best of three heuristics and the order as given."""

import heapq
from collections.abc import Callable, Iterator, Sequence

from passes.analyses.budget import Budget
from passes.analyses.dataflow import Dataflow, Tensor
from passes.analyses.liveness import Liveness
from passes.analyses.reachability import Reachability


def schedule(flow: Dataflow, reachability: Reachability, budget: Budget) -> Liveness:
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


def is_proven_minimal(flow: Dataflow, liveness: Liveness, reachability: Reachability) -> bool:
    """Whether all that is live at the peak is live at that step in every order, so that none does better."""
    if not liveness.order:
        return True
    peak_step = liveness.order[liveness.peak_time]
    reaches = reachability.is_known_to_reach

    def always_live(tensor: Tensor) -> bool:
        if tensor.size == 0 or tensor.writer == peak_step or peak_step in tensor.readers:
            return True
        written_before = tensor.writer is None or reaches(tensor.writer, peak_step)
        return written_before and (tensor.is_output or any(reaches(peak_step, r) for r in tensor.readers))

    return all(always_live(flow.tensors[tensor]) for tensor in liveness.live_at_peak())


def list_order(flow: Dataflow) -> list[int]:
    """Of the steps that are ready, always run the one that leaves the fewest bytes live."""
    tensors = flow.tensors
    readers_left = [len(tensor.readers) for tensor in tensors]
    producers_left = [len(producers) for producers in flow.producers]
    growth = [0] * len(flow)
    for tensor in tensors:
        if tensor.writer is not None and (tensor.readers or tensor.is_output):
            growth[tensor.writer] += tensor.size
        if len(tensor.readers) == 1 and not tensor.is_output:
            growth[tensor.readers[0]] -= tensor.size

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
            if readers_left[read] == 1 and not tensors[read].is_output:
                last_reader = next(reader for reader in tensors[read].readers if not done[reader])
                growth[last_reader] -= tensors[read].size
                if not producers_left[last_reader]:
                    heapq.heappush(ready, (growth[last_reader], last_reader))
        for consumer in flow.consumers[step]:
            producers_left[consumer] -= 1
            if not producers_left[consumer]:
                heapq.heappush(ready, (growth[consumer], consumer))
    return order


def depth_first_order(flow: Dataflow, reachability: Reachability) -> list[int]:
    """Compute the operand with the most work behind it first, so that no other waits through that work."""
    lightness = [-reachability.ancestors_at_most(step) for step in range(len(flow))]
    return _operands_first(flow, lambda steps: iter(sorted(steps, key=lightness.__getitem__)))


def post_order(flow: Dataflow) -> list[int]:
    """Compute each step's operands from left to right, just before it."""
    return _operands_first(flow, iter)


def _operands_first(flow: Dataflow, in_turn: Callable[[Sequence[int]], Iterator[int]]) -> list[int]:
    seen = [False] * len(flow)
    order = []
    for sink in in_turn([step for step, consumers in enumerate(flow.consumers) if not consumers]):
        path = [(sink, in_turn(flow.producers[sink]))]
        while path:
            for producer in path[-1][1]:
                if not seen[producer]:
                    seen[producer] = True
                    path.append((producer, in_turn(flow.producers[producer])))
                    break
            else:
                order.append(path.pop()[0])
    return order
