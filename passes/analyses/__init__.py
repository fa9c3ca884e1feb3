"""Memory analyses whose cost is capped by a budget. See docs/internals/passes.md."""

from passes.analyses.budget import ANALYSES, Allowances, Budget, Spending
from passes.analyses.memory_plan import MemoryPlan, plan_memory
from passes.analyses.steps import Step

__all__ = ["ANALYSES", "Allowances", "Budget", "MemoryPlan", "Spending", "Step", "plan_memory"]
