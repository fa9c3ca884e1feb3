"""Budgets for analyses that cost more than linear time.

Costs are counted in units of work and never in seconds, so an analysis stops at the same place on every
machine.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Measured with benchmarks/analyses.py; docs/internals/passes.md says what each unit is.
_DEFAULT_ALLOWANCES = {
    "reachability": 8_000_000,
    "memory_scheduling": 500_000,
    "buffer_assignment": 2_000_000,
}
ANALYSES = tuple(_DEFAULT_ALLOWANCES)


class Budget:
    """The work that one run of one analysis may do. An allowance of None is unlimited."""

    def __init__(self, allowance: int | None = None) -> None:
        if allowance is not None and allowance < 0:
            raise ValueError(f"a budget cannot be negative ({allowance}); pass None for no limit")
        self._allowance = allowance
        self._spent = 0

    @property
    def allowance(self) -> int | None:
        return self._allowance

    @property
    def spent(self) -> int:
        """All that was deducted, up to the allowance."""
        return self._spent if self._allowance is None else min(self._spent, self._allowance)

    def deduct(self, cost: int) -> bool:
        """Spend `cost` if it is positive, and say whether any budget is left."""
        if cost > 0:
            self._spent += cost
        return self.can_continue()

    def can_continue(self) -> bool:
        return self._allowance is None or self._spent < self._allowance


@dataclass(frozen=True)
class Spending:
    """What one analysis used. If `capped`, it ran out and gave its cautious answer."""

    analysis: str
    allowance: int | None
    spent: int
    capped: bool


@dataclass(frozen=True)
class Allowances:
    """How much each analysis may spend: its entry in `by_pass`, or `nodes // sampling_rate` if that is more.

    A missing or negative entry lifts that analysis's cap. A rate of None, or below 1, lifts them all.
    """

    sampling_rate: int | None = 1
    by_pass: Mapping[str, int] = field(default_factory=_DEFAULT_ALLOWANCES.copy)

    def budget(self, pass_name: str, nodes: int) -> Budget:
        floor = self.by_pass.get(pass_name, -1)
        if self.sampling_rate is None or self.sampling_rate <= 0 or floor < 0:
            return Budget()
        return Budget(max(floor, nodes // self.sampling_rate))
