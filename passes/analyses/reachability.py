"""Which steps run before which in every valid order."""

from passes.analyses.budget import Budget
from passes.analyses.steps import StepGraph

_WORD_BITS = 64


class Reachability:
    """One bit set of ancestors per step: quadratic in time and memory, at one unit per word merged.

    When the budget ends, the remaining steps get no set, and both questions get their cautious answer.
    """

    def __init__(self, flow: StepGraph, budget: Budget) -> None:
        self._ancestors: list[int] = []
        for producers in flow.producers:
            if not budget.deduct(1 + sum(1 + producer // _WORD_BITS for producer in producers)):
                break
            ancestors = 0
            for producer in producers:
                ancestors |= self._ancestors[producer] | 1 << producer
            self._ancestors.append(ancestors)

    def is_known_to_reach(self, first: int, second: int) -> bool:
        """Whether a path from `first` to `second` is proven. A step does not reach itself."""
        return first < second < len(self._ancestors) and bool(self._ancestors[second] >> first & 1)

    def ancestors_at_most(self, step: int) -> int:
        """How many steps reach `step`; past the cap, how many were given before it."""
        return self._ancestors[step].bit_count() if step < len(self._ancestors) else step
