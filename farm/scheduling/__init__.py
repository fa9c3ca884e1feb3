"""Decide which task runs next, and where, with no clock and no Ray. See docs/internals/scheduling.md."""

from farm.scheduling.placement import Node, Placement
from farm.scheduling.ranges import scheduling_ranges
from farm.scheduling.scheduler import Assignment, Scheduler

__all__ = ["Assignment", "Node", "Placement", "Scheduler", "scheduling_ranges"]
