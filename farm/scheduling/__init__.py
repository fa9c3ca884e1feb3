"""Decide which slot runs which shard next, with no clock and no Ray. See docs/scheduling.md."""

from farm.scheduling.ranges import scheduling_ranges
from farm.scheduling.scheduler import Assignment, Scheduler

__all__ = ["Assignment", "Scheduler", "scheduling_ranges"]
