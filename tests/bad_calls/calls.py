"""Spoils a valid call in each of many ways."""

import numpy as np


def bad_calls(example):
    """Each with what was done to it. Some turn out valid. The first is the example's own call."""
    feeds = example.feeds
    yield "nothing changed", feeds
    axes = [
        (value.name, axis)
        for value in example.model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param
    ]
    by_size = {}
    for name, axis in axes:
        by_size.setdefault(feeds[name].shape[axis], []).append((name, axis))
    for together in [*([place] for place in axes), *(group for group in by_size.values() if len(group) > 1)]:
        size = feeds[together[0][0]].shape[together[0][1]]
        for other in sorted({0, 1, size - 1, size + 1, 5 * size} - {size}):
            changed = dict(feeds)
            for name, axis in together:
                changed[name] = np.take(changed[name], np.arange(other) % size, axis)
            yield f"{together} of size {other}", changed
    for name, array in feeds.items():
        # So many turns are valid, and would never end.
        for what, spoilt in _with_bad_elements(array, may_be_largest=example.op != "Loop"):
            yield f"{name} with {what}", feeds | {name: spoilt}
        for axis in [axis for axis in range(array.ndim) if (name, axis) not in axes][-1:]:
            yield f"{name} with a fixed dim doubled", feeds | {name: np.repeat(array, 2, axis)}
    name, array = next(iter(feeds.items()))
    yield f"{name} with one dim more", feeds | {name: array[None]}
    yield f"{name} as float64", feeds | {name: array.astype(np.float64)}


def _with_bad_elements(array, *, may_be_largest):
    if array.dtype == bool and array.ndim == 1:
        for kept in sorted({0, 1, array.size - 1}):
            yield f"{kept} true", np.arange(array.size) < kept
    elif array.dtype in (np.int32, np.int64):
        ends, most = np.iinfo(array.dtype), min(int(np.abs(array).max()), 100)
        numbers = dict.fromkeys(
            (-1, 0, most + 1, -most - 2, 300, -300, ends.min, *[ends.max] * may_be_largest)
        )
        for place in dict.fromkeys((0, array.size - 1)):
            for number in numbers:
                spoilt = array.copy()
                spoilt.flat[place] = number
                yield f"{number} at {place}", spoilt
