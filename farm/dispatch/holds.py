"""Shows a shared Ray the CPUs that are lent to jobs, so that other programs do not count them as free.

A job's process is no task of Ray's. So an idle task holds a CPU in its place, once the loan has outlasted a poll.
"""

import itertools
import time
from collections import Counter, defaultdict
from functools import cached_property
from typing import Any

from farm.dispatch.tenancy import Tenancy


class Holds:
    def __init__(self, tenancy: Tenancy | None) -> None:
        self._tenancy, self._tickets = tenancy, itertools.count(-1, -1)
        self.lent: Counter[str] = Counter()
        """By node."""
        self._lent_before: Counter[str] = Counter()
        self._held: defaultdict[str, dict[int, Any]] = defaultdict(dict)

    def catch_up(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for node in self._held:
            self.make_room(node)
        for node, count in (self.lent & self._lent_before).items():
            while self._tenancy and len(self._held[node]) < count:
                placed = self._task.options(
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
                )
                ticket = next(self._tickets)
                self._held[node][ticket] = placed.remote(self._tenancy.sent(ticket, node))
        self._lent_before = self.lent.copy()

    def make_room(self, node: str) -> None:
        """Gives up the CPUs there whose loans are over."""
        import ray

        while self._tenancy and len(self._held[node]) > self.lent[node]:
            ticket, task = self._held[node].popitem()
            self._tenancy.ended(ticket, has_run=True)
            ray.cancel(task)

    @cached_property
    def _task(self) -> Any:
        import ray

        def hold(mark: str) -> None:
            from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

            try:
                _internal_kv_put(mark, b"")
                while True:  # Ray's cancelling interrupts it only between two sleeps.
                    time.sleep(0.02)
            finally:
                _internal_kv_del(mark)

        return ray.remote(num_cpus=1, max_retries=0)(hold)
