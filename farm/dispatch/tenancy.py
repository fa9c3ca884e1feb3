"""What the relay asks of a Ray that it shares with other programs: who holds its CPUs, and for more of them."""

import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from farm.dispatch import ray_internals
from farm.dispatch.census import Census, Survey
from farm.dispatch.ray_internals import Bundle, delete_keys_under, free_cpus, keys_under, standing_request

T = TypeVar("T")

_OWN: dict[str, float] = {"CPU": 1, "compile-farm": 0}
"""Ray keeps one request for the whole cluster, as a list of bundles of resources. The farm's bundles ask for none of
a resource of its own, which changes nothing for the autoscaler and tells them from other programs'."""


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
        self._warming = [(node, future) for node, future in self._warming if not future.done()]
        free = self._on_cluster(lambda: free_cpus())
        for node, _ in self._warming:
            free[node] = free.get(node, 0) + 1
        with self._counting:
            is_in_doubt = self._census.is_in_doubt
        marks = keys_under(self._prefix) if is_in_doubt else ()
        begun = [int(mark.rpartition(b"/")[2]) for mark in marks]
        with self._counting:
            return self._census.survey(cores, free, begun, time.monotonic())

    def request(self, cores: int) -> None:
        """Asks again for as long as it needs any, since another program's request replaces the whole."""
        if cores or self._requested:
            is_less, self._requested = cores < self._requested, cores
            self._on_cluster(lambda: _ask_for(cores, may_lower=is_less))

    def leave(self) -> None:
        self.request(0)
        delete_keys_under(self._prefix)  # The marks of workers that were killed.

    def _on_cluster(self, call: Callable[[], T]) -> T:
        """Ray Client does not pass these calls on, so a task that takes no CPU makes them."""
        if not self._is_client:
            return call()
        import ray

        for module in (sys.modules[__name__], ray_internals):  # That node may lack the farm.
            ray.cloudpickle.register_pickle_by_value(module)
        answer: T = ray.get(ray.remote(num_cpus=0)(call).remote())
        return answer


def _ask_for(cores: int, *, may_lower: bool) -> None:
    """Adds CPUs to what others ask for, up to `cores`. Builds share one part, so only a change of mind lowers it."""
    from ray.autoscaler.sdk import request_resources

    standing = standing_request()
    others = [bundle for bundle in standing if bundle[0] != _OWN]
    wanted = max(cores - int(sum(resources.get("CPU", 0) for resources, _ in others)), 0)
    if wanted > (own := len(standing) - len(others)) or (may_lower and wanted < own):
        bundles: list[Bundle] = [*others, *[(_OWN, {})] * wanted]
        request_resources(
            bundles=[resources for resources, _ in bundles],
            bundle_label_selectors=[labels for _, labels in bundles],
        )
