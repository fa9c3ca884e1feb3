"""Generates inputs for a whole variant."""

from typing import Any

import numpy as np

from farm.bundle.feeds import as_dtype
from farm.bundle.program import Program
from farm.errors import UsageError

DYNAMIC_SIZES = (16, 1, 64, 256)
"""Tried in turn, since a model may need more than some size, or just 1."""


def generated_feeds(program: Program, size: int) -> dict[str, Any]:
    """Every dynamic dim but a leading one gets `size`."""
    random = np.random.default_rng(size)
    ports = [port for port in program.inputs if port.default is None]
    later = {dim for port in ports for dim in (port.shape or ())[1:]}
    limits: dict[str, int] = {}
    for guard in program.guards.indices:
        for name in guard.inputs:
            if len(guard.inputs) == 1 and all(limit.isdigit() for limit in guard.limits):
                limits[name] = min(*map(int, guard.limits), limits.get(name, 1 << 31))
    feeds = {}
    for port in ports:
        name = program.values[port.value].dtype
        if not name or port.shape is None:
            raise UsageError(f'cannot make up input "{port.name}" of type {port.type}; give sample inputs')
        dtype = as_dtype(name)
        leads = len(port.shape) > 1 and port.shape[0] not in later - {None}
        shape = [
            dim if isinstance(dim, int) else 1 if leads and not axis else size
            for axis, dim in enumerate(port.shape)
        ]
        array: Any
        if port.name in limits and dtype.kind in "iu":
            array = random.integers(0, max(limits[port.name], 1), shape)
        elif dtype.itemsize == 1:
            array = random.integers(0, 2 if dtype.kind == "b" else 100, shape)
        elif dtype.kind in "iu":
            array = np.ones(shape)  # Valid as a mask, a length, a count and an index.
        else:
            array = random.standard_normal(shape) if np.prod(shape) > 4 else random.uniform(0.5, 1.0, shape)
        feeds[port.name] = np.asarray(array).astype(str if dtype.kind == "O" else dtype).astype(dtype)
    return feeds
