"""Divides a recorded call among its clusters, and its time among its dispatches."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from workers.profiling.recording import Dispatch


def by_cluster(
    call: Sequence[Dispatch],
    pieces: Sequence[str],
    kernels: Mapping[str, Collection[str] | None],
    executables: Mapping[int, Collection[str]],
) -> list[list[Dispatch]]:
    """`pieces` has each cluster's piece, in the order in which they run, and `kernels` their kernels, if known.

    A piece has one executable, unless it only moves data. Clusters in a row with the same piece share its
    submissions equally.
    """
    found: list[list[Dispatch]] = [[] for _ in pieces]
    computing = [place for place, piece in enumerate(pieces) if kernels[piece] is None or kernels[piece]]
    ahead = iter([(piece, list(row)) for piece, row in itertools.groupby(computing, pieces.__getitem__)])
    owners: dict[int, str] = {}
    places = [0]

    def fits(piece: str, executable: int) -> bool:
        if executable in owners or piece in owners.values():
            return owners.get(executable) == piece
        return all(name in executables[executable] for name in kernels[piece] or ())

    # A guard's report waits for no other cluster, so it may start out of turn.
    queued = sorted(call, key=lambda each: each.submission)
    for executable, run in itertools.groupby(queued, lambda each: each.executable):
        piece, places = next((row for row in ahead if fits(row[0], executable)), ("", places))
        owners.setdefault(executable, piece)
        submissions = [list(each) for _, each in itertools.groupby(run, lambda each: each.submission)]
        for number, submission in enumerate(submissions):
            found[places[number * len(places) // len(submissions)]] += submission
    return found


def shares_of_time(dispatches: Sequence[Dispatch]) -> list[float]:
    """Seconds for each. Those that run side by side share that time equally, so the sum is time on the clock."""
    moments = sorted((moment, n) for n, each in enumerate(dispatches) for moment in (each.start, each.end))
    shares = [0.0] * len(dispatches)
    running: set[int] = set()
    for (moment, number), (following, _) in itertools.pairwise(moments):
        running ^= {number}
        for each in running:
            shares[each] += (following - moment) / len(running)
    return shares
