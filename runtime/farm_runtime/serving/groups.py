"""Runs a padded batch as groups of rows of like length, each cut to its longest row."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.padding import Axes, Padding

_TOKENS_OF_A_CALL = 20
"""What one more call costs. Much of it is reading the weights again, which grows with a model as a token does."""
_THREADS_OF_A_GROUP = 2
"""A few rows cannot keep many cores busy, so on those several groups run at once."""

Feeds = Mapping[str, Any]


class Group(NamedTuple):
    rows: NDArray[np.intp] | slice
    length: int

    def within(self, axes: Axes) -> tuple[Any, ...]:
        """The index of its part of a tensor."""
        parts: dict[int, Any] = dict.fromkeys(axes.tokens, slice(self.length))
        if axes.batch is not None:
            parts[axes.batch] = self.rows
        return (*(parts.get(axis, slice(None)) for axis in range(max(parts, default=-1) + 1)), ...)

    def of(self, padding: Padding, feeds: Feeds) -> Feeds:
        return {**feeds, **{name: feeds[name][self.within(axes)] for name, axes in padding.inputs.items()}}


def groups_of(padding: Padding, feeds: Feeds) -> list[Group]:
    """None at all if the plain call is the one to make: only padding on the right was shown to change nothing."""
    if not (padding.trims and _are_aligned(padding, feeds)):
        return []
    real = feeds[padding.mask] != 0
    if not (real.size and real[:, 0].all()) or (real[:, 1:] > real[:, :-1]).any():
        return []
    lengths = real.sum(axis=1)
    groups = cheapest_groups(lengths) if padding.splits else [Group(slice(None), int(lengths.max()))]
    return [] if len(groups) == 1 and groups[0].length == real.shape[1] else groups


def _are_aligned(padding: Padding, feeds: Feeds) -> bool:
    """An input may be left to its default, or have a dim of 1 that the model broadcasts."""
    if not all(isinstance(feeds.get(name), np.ndarray) for name in padding.inputs):
        return False
    rows, length = feeds[padding.mask].shape
    return all(
        feeds[name].shape[axis] == (rows if axis == axes.batch else length)
        for name, axes in padding.inputs.items()
        for axis in (axes.batch, *axes.tokens)
        if axis is not None
    )


def cheapest_groups(lengths: NDArray[np.intp]) -> list[Group]:
    """Those with the fewest tokens, calls included. The longest come first."""
    order = np.argsort(lengths, kind="stable")
    distinct, counts = np.unique(lengths, return_counts=True)
    ends = np.concatenate([[0], counts.cumsum()])
    # For the rows of the first so many lengths: their least cost, and where their last group then starts.
    costs, starts = np.zeros_like(ends), [0]
    for count, length in enumerate(distinct, 1):
        options = costs[:count] + (ends[count] - ends[:count]) * length
        starts.append(int(options.argmin()))
        costs[count] = options[starts[count]] + _TOKENS_OF_A_CALL
    groups, count = [], len(distinct)
    while count:
        groups.append(Group(order[ends[starts[count]] : ends[count]], int(distinct[count - 1])))
        count = starts[count]
    return groups


def run_groups(
    padding: Padding,
    feeds: Feeds,
    groups: Sequence[Group],
    names: Sequence[str],
    run: Callable[[Feeds], list[Any]],
    threads: int = 1,
) -> list[Any]:
    """The whole batch's outputs of these names. `run` gives them for one group."""
    parts = [group.of(padding, feeds) for group in groups]  # Now, while the interpreter is in the caches.
    if (at_once := min(threads // _THREADS_OF_A_GROUP, len(groups))) > 1:
        with ThreadPoolExecutor(at_once) as callers:  # Threads that outlived the call would endanger forks.
            results = list(callers.map(run, parts))
    else:
        results = list(map(run, parts))
    rows, length = feeds[padding.mask].shape
    wholes = []
    for name, pieces in zip(names, zip(*results, strict=True), strict=True):
        axes = padding.outputs[name]
        sizes = dict.fromkeys(axes.tokens, length) | {axes.batch: rows}
        whole = np.zeros([sizes.get(*each) for each in enumerate(pieces[0].shape)], pieces[0].dtype)
        for group, piece in zip(groups, pieces, strict=True):
            whole[group.within(axes)] = piece
        wholes.append(whole)
    return wholes
