"""Run the three capped analyses, and gather their answers into a plan."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from passes.analyses.budget import Allowances, Budget, Spending
from passes.analyses.buffer_assignment import LiveBuffer, assign_offsets
from passes.analyses.memory_scheduling import is_proven_minimal, schedule
from passes.analyses.reachability import Reachability
from passes.analyses.steps import Step, StepGraph


@dataclass(frozen=True)
class MemoryPlan:
    order: tuple[int, ...]
    """Positions in the given steps, in the order to run them."""
    peak_bytes: int
    """The most bytes live at once in `order`, scratch included. Exact at any budget."""
    arena_bytes: int
    """The size of an arena that holds every tensor at its offset, and all scratch. At least the peak."""
    offsets: Mapping[str, int]
    live_at_peak: tuple[str, ...]
    """Largest first."""
    spending: tuple[Spending, ...]
    peak_is_minimal: bool
    """True if it is proven that no order has a lower peak."""


def plan_memory(
    steps: Sequence[Step],
    sizes: Mapping[str, int],
    outputs: Collection[str],
    allowances: Allowances,
    timed: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> MemoryPlan:
    """Order `steps`, which must come in a valid order, for a low peak, and lay their tensors out.

    A tensor absent from `sizes` takes no room. One that no step writes is live from the start, and
    `outputs` stay live to the end. `timed(name)` is entered around each analysis.
    """
    spending = []

    @contextmanager
    def analysis(name: str) -> Iterator[Budget]:
        budget = allowances.budget(name, len(steps))
        with timed(name):
            yield budget
        spending.append(Spending(name, budget.allowance, budget.spent, capped=not budget.can_continue()))

    with analysis("reachability") as budget:
        flow = StepGraph(steps, sizes, outputs)
        reachability = Reachability(flow, budget)
    with analysis("memory_scheduling") as budget:
        liveness = schedule(flow, reachability, budget)
        peak_is_minimal = is_proven_minimal(flow, liveness, reachability)
    with analysis("buffer_assignment") as budget:
        buffers = list(map(LiveBuffer, flow.sizes, liveness.first, liveness.last))
        buffers += [
            LiveBuffer(flow.scratch[s], t, t) for t, s in enumerate(liveness.order) if flow.scratch[s]
        ]
        offsets = assign_offsets(buffers, budget)

    at_peak = sorted(liveness.live_at_peak(), key=lambda tensor: -flow.sizes[tensor])
    return MemoryPlan(
        order=liveness.order,
        peak_bytes=liveness.peak_bytes,
        arena_bytes=max((offsets[index] + buffer.size for index, buffer in enumerate(buffers)), default=0),
        offsets={name: offsets[tensor] for tensor, name in enumerate(flow.names)},
        live_at_peak=tuple(flow.names[tensor] for tensor in at_peak if flow.sizes[tensor]),
        spending=tuple(spending),
        peak_is_minimal=peak_is_minimal,
    )
