"""What the relay asks of a Ray that it shares with other programs: who holds its CPUs, and for more of them."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from farm.dispatch.census import Census, Survey

T = TypeVar("T")


class Tenancy:
    def __init__(self, *, is_client: bool) -> None:
        self._is_client = is_client
        self._prefix = f"compile-farm/{secrets.token_hex(8)}/"
        self._census, self._counting = Census(), threading.Lock()
        self._warming: list[tuple[str, Any]] = []
        self._requested = 0

    def sent(self, ticket: int, node: str) -> str:
        """Returns the key that the task must keep in Ray's key-value store while it runs."""
        with self._counting:
            self._census.sent(ticket, node, time.monotonic())
        return f"{self._prefix}{ticket}"

    def ended(self, ticket: int, *, has_run: bool) -> None:
        with self._counting:
            self._census.ended(ticket, has_run=has_run)

    def warming(self, node: str, future: Any) -> None:
        """A worker is getting ready there, so its CPU is as good as free."""
        self._warming.append((node, future))

    def survey(self, cores: Mapping[str, int]) -> Survey:
        from ray._private.state import available_resources_per_node
        from ray.experimental.internal_kv import _internal_kv_list

        self._warming = [(node, future) for node, future in self._warming if not future.done()]
        available = self._on_cluster(lambda: available_resources_per_node())
        free = {node: resources.get("CPU", 0) for node, resources in available.items()}
        for node, _ in self._warming:
            free[node] = free.get(node, 0) + 1
        with self._counting:
            is_in_doubt = self._census.is_in_doubt
        marks = _internal_kv_list(self._prefix) if is_in_doubt else ()
        begun = [int(mark.rpartition(b"/")[2]) for mark in marks]
        with self._counting:
            return self._census.survey(cores, free, begun, time.monotonic())

    def request(self, cores: int) -> None:
        """Ray keeps one request for the whole cluster, so a build that needs no more leaves it alone."""
        if cores != self._requested:
            from ray.autoscaler.sdk import request_resources

            self._requested = cores
            self._on_cluster(lambda: request_resources(num_cpus=cores))

    def leave(self) -> None:
        from ray.experimental.internal_kv import _internal_kv_del

        self.request(0)
        _internal_kv_del(self._prefix, del_by_prefix=True)  # The marks of workers that were killed.

    def _on_cluster(self, call: Callable[[], T]) -> T:
        """Ray Client does not pass these calls on, so a task that takes no CPU makes them."""
        if not self._is_client:
            return call()
        import ray

        answer: T = ray.get(ray.remote(num_cpus=0)(call).remote())
        return answer
