"""Which CPUs have kernels at all. A build where nothing changed may ask, so this imports nothing."""

from collections.abc import Collection

_LEAST_FEATURES = {"x86_64": ({"avx2", "fma", "f16c"}, {"avx512bw"}), "aarch64": (set[str](),)}


def has_kernels(architecture: str, features: Collection[str]) -> bool:
    return any(needed.issubset(features) for needed in _LEAST_FEATURES.get(architecture, ()))
