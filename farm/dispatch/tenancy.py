"""What the relay asks of a Ray that it shares with other programs: who holds its CPUs, and for more of them."""

import json
import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from farm.dispatch.census import Census, Survey

T = TypeVar("T")

_OWN: dict[str, float] = {"CPU": 1, "compile-farm": 0}
"""Ray keeps one request for the whole cluster, as a list of bundles of resources. The farm's bundles ask for none of
a resource of its own, which changes nothing for the autoscaler and tells them from other programs'."""

_Bundle = tuple[dict[str, float], dict[str, str]]
"""Resources, and the labels that their node must have."""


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
        """Asks again for as long as it needs any, since another program's request replaces the whole."""
        if cores or self._requested:
            is_less, self._requested = cores < self._requested, cores
            self._on_cluster(lambda: _ask_for(cores, may_lower=is_less))

    def leave(self) -> None:
        from ray.experimental.internal_kv import _internal_kv_del

        self.request(0)
        _internal_kv_del(self._prefix, del_by_prefix=True)  # The marks of workers that were killed.

    def _on_cluster(self, call: Callable[[], T]) -> T:
        """Ray Client does not pass these calls on, so a task that takes no CPU makes them."""
        if not self._is_client:
            return call()
        import ray

        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # That node may lack the farm.
        answer: T = ray.get(ray.remote(num_cpus=0)(call).remote())
        return answer


def _ask_for(cores: int, *, may_lower: bool) -> None:
    """Adds CPUs to what others ask for, up to `cores`. Builds share one part, so only a change of mind lowers it."""
    from ray.autoscaler.sdk import request_resources

    standing = _standing()
    others = [bundle for bundle in standing if bundle[0] != _OWN]
    wanted = max(cores - int(sum(resources.get("CPU", 0) for resources, _ in others)), 0)
    if wanted > (own := len(standing) - len(others)) or (may_lower and wanted < own):
        bundles: list[_Bundle] = [*others, *[(_OWN, {})] * wanted]
        request_resources(
            bundles=[resources for resources, _ in bundles],
            bundle_label_selectors=[labels for _, labels in bundles],
        )


def _standing() -> list[_Bundle]:
    """Ray has no public call for this, and each of its two autoscalers keeps the request in its own way."""
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated import common_pb2
    from ray.experimental.internal_kv import _internal_kv_get, internal_kv_get_gcs_client

    if not is_autoscaler_v2():
        stored = _internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL)
        return [(resources, {}) for resources in json.loads(stored or "[]")]
    found: list[_Bundle] = []
    negation = vars(common_pb2)["LABEL_OPERATOR_NOT_IN"]
    for constraint in get_cluster_resource_state(internal_kv_get_gcs_client()).cluster_resource_constraints:
        for each in constraint.resource_requests:
            labels = {
                rule.label_key: f"{'!' * (rule.operator == negation)}in({','.join(rule.label_values)})"
                for selector in each.request.label_selectors
                for rule in selector.label_constraints
            }
            found += [(dict(each.request.resources_bundle), labels)] * each.count
    return found
