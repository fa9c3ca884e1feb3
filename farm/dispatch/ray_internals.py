"""What sharing a Ray needs of its private parts, which may change with any release.

The relay joins a shared Ray only on a known release. What a private Ray can do without is in lean_ray.py.
"""

import json

from farm_runtime.errors import FarmError

RELEASES = ("2.60", "2.61")
"""Those that this is known to fit. pyproject.toml allows no other."""

Bundle = tuple[dict[str, float], dict[str, str]]
"""Resources, and the labels that their node must have."""


def require_known_release() -> None:
    import ray

    if ray.__version__.rpartition(".")[0] not in RELEASES:
        raise FarmError(
            f"compile-farm can share Ray {' or '.join(RELEASES)}, and {ray.__version__} is installed;"
            " install one of those, here and on every node"
        )


def keys_under(prefix: str) -> list[bytes]:
    """In Ray's key-value store."""
    from ray.experimental.internal_kv import _internal_kv_list

    keys: list[bytes] = _internal_kv_list(prefix)
    return keys


def delete_keys_under(prefix: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(prefix, del_by_prefix=True)


def free_cpus() -> dict[str, float]:
    """By node."""
    from ray._private.state import available_resources_per_node

    return {node: resources.get("CPU", 0) for node, resources in available_resources_per_node().items()}


def standing_request() -> list[Bundle]:
    """Ray has no public call for this, and each of its two autoscalers keeps the request in its own way."""
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated import common_pb2
    from ray.experimental.internal_kv import _internal_kv_get, internal_kv_get_gcs_client

    if not is_autoscaler_v2():
        stored = _internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL)
        return [(resources, {}) for resources in json.loads(stored or "[]")]
    found: list[Bundle] = []
    negation = vars(common_pb2)["LABEL_OPERATOR_NOT_IN"]
    for constraint in get_cluster_resource_state(internal_kv_get_gcs_client()).cluster_resource_constraints:
        for each in constraint.resource_requests:
            labels = {
                rule.label_key: f"{'!' * (rule.operator == negation)}in({','.join(sorted(rule.label_values))})"
                for selector in each.request.label_selectors
                for rule in selector.label_constraints
            }
            found += [(dict(each.request.resources_bundle), labels)] * each.count
    return found
