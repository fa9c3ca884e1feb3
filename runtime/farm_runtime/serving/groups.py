"""Runs a padded batch as groups of rows of like length, each cut to its longest row."""

import heapq
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.padding import Axes, Padding

_POOLED_CALL, _SINGLE_THREADED_CALL = 20, 8
"""What one more call costs, in tokens. Each reads the weights again, and a pool's threads wait for each other."""
_GAIN_OF_ONE_THREAD = 1.05
"""How much more a core gets done with groups of its own."""

Feeds = Mapping[str, Any]
Rows = NDArray[np.intp]
"""Their numbers, or a length for each."""


class Group(NamedTuple):
    rows: Rows | slice
    length: int

    def within(self, axes: Axes) -> tuple[Any, ...]:
        """The index of its part of a tensor."""
        parts: dict[int, Any] = dict.fromkeys(axes.tokens, slice(self.length))
        if axes.batch is not None:
            parts[axes.batch] = self.rows
        return (*(parts.get(axis, slice(None)) for axis in range(max(parts, default=-1) + 1)), ...)

    def of(self, padding: Padding, feeds: Feeds) -> Feeds:
        return {**feeds, **{name: feeds[name][self.within(axes)] for name, axes in padding.inputs.items()}}


class Schedule(NamedTuple):
    groups: list[Group]
    at_once: int = 1
    is_single_threaded: bool = False
    """Each group runs on one thread, and not on the session's pool."""


def schedule_of(padding: Padding, feeds: Feeds, threads: int) -> Schedule | None:
    """None if the plain call is the one to make: only padding on the right was shown to change nothing."""
    if not (padding.trims and _are_aligned(padding, feeds)):
        return None
    real = feeds[padding.mask] != 0
    if not (real.size and real[:, 0].all()) or (real[:, 1:] > real[:, :-1]).any():
        return None
    lengths = real.sum(axis=1)
    order = np.argsort(lengths, kind="stable")
    groups = (
        cheapest_groups(lengths, order, _POOLED_CALL)
        if padding.splits
        else [Group(slice(None), int(lengths.max()))]
    )
    if len(groups) == 1 and groups[0].length == real.shape[1]:
        return None
    if padding.splits and 1 < threads <= len(lengths):
        own, longest = _groups_by_thread(lengths, order, threads)
        pooled = sum(_tokens(lengths, group) + _POOLED_CALL for group in groups)
        if longest * threads <= _GAIN_OF_ONE_THREAD * pooled:
            return Schedule(own, threads, is_single_threaded=True)
    # A few rows cannot keep many cores busy.
    return Schedule(groups, max(threads // 2, 1))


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


def _tokens(lengths: Rows, group: Group) -> int:
    return len(lengths[group.rows]) * group.length


def _groups_by_thread(lengths: Rows, order: Rows, threads: int) -> tuple[list[Group], int]:
    """The largest first, and the cost of the busiest thread, if each takes the next group once it is free."""
    middles = lengths[order].cumsum() - lengths[order] / 2
    shares = np.split(order, middles.searchsorted(np.arange(1, threads) * lengths.sum() / threads))
    groups = [group for share in shares for group in cheapest_groups(lengths, share, _SINGLE_THREADED_CALL)]
    groups.sort(key=partial(_tokens, lengths), reverse=True)
    loads = [0] * threads
    for group in groups:
        heapq.heapreplace(loads, loads[0] + _tokens(lengths, group) + _SINGLE_THREADED_CALL)
    return groups, max(loads)


def cheapest_groups(lengths: Rows, order: Rows, call: int) -> list[Group]:
    """Those with the fewest tokens, calls included, for the rows in `order`, which has the shortest first."""
    distinct, counts = np.unique(lengths[order], return_counts=True)
    ends = np.concatenate([[0], counts.cumsum()])
    # For the rows of the first so many lengths: their least cost, and where their last group then starts.
    costs, starts = np.zeros_like(ends), [0]
    for count, length in enumerate(distinct, 1):
        options = costs[:count] + (ends[count] - ends[:count]) * length
        starts.append(int(options.argmin()))
        costs[count] = options[starts[count]] + call
    groups, count = [], len(distinct)
    while count:
        groups.append(Group(order[ends[starts[count]] : ends[count]], int(distinct[count - 1])))
        count = starts[count]
    return groups


def run_groups(
    padding: Padding,
    feeds: Feeds,
    schedule: Schedule,
    names: Sequence[str],
    run: Callable[[Feeds], list[Any]],
) -> list[Any]:
    """The whole batch's outputs of these names. `run` gives them for one group."""
    groups = schedule.groups
    parts = [group.of(padding, feeds) for group in groups]  # Now, while the interpreter is in the caches.
    results = _on_threads(run, parts, min(schedule.at_once, len(groups)))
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


def _on_threads(run: Callable[[Feeds], list[Any]], parts: Sequence[Feeds], count: int) -> list[list[Any]]:
    """Threads that outlived the call would endanger forks, and Python's pool refuses work once `main` has returned."""
    results: dict[int, list[Any]] = {}
    errors: list[BaseException] = []
    waiting = enumerate(parts)

    def work() -> None:
        try:
            for place, part in waiting:
                if not errors:
                    results[place] = run(part)
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=work) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(parts))]
