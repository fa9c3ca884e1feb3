"""Tells this build's share of a cluster from other programs', and notices when nothing moves.

Ray says how many CPUs of a node are free, but neither who holds the rest nor whether a task has begun. So each task
leaves a mark as it begins. This module has no clock and no Ray: the relay hands it what it has seen.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

SECONDS_TO_BEGIN = 3.0
"""On a node that had room, where Ray may first have to start a worker."""
STALL_SECONDS = 10.0
_REMINDER_SECONDS = 300.0


@dataclass
class _Sent:
    node: str
    due: float
    """When it should have begun."""
    has_begun: bool = False


@dataclass(frozen=True)
class Survey:
    taken: dict[str, int]
    """By node, the CPUs that this build cannot have."""
    waiting: list[int]
    """The tasks that have not begun, though they have had time to. The oldest is first."""
    stalled: str | None = None
    """Why nothing moves, when it is time to say so."""


class Census:
    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}
        self._counts: Counter[str] = Counter()
        self._most: Counter[str] = Counter()
        """The highest that each count has been since the last survey."""
        self._share: dict[str, int] = {}
        """By node, how many tasks of this build could run at the last survey."""
        self._seemed_taken: dict[str, int] = {}
        self._still_since: float | None = None
        self._patience = STALL_SECONDS

    @property
    def is_in_doubt(self) -> bool:
        """Some task has not been seen to begin."""
        return not all(sent.has_begun for sent in self._sent.values())

    def sent(self, ticket: int, node: str, now: float) -> None:
        self._counts[node] += 1
        self._most[node] = max(self._most[node], self._counts[node])
        is_in_line = self._counts[node] > self._share.get(node, 0)
        self._sent[ticket] = _Sent(node, now if is_in_line else now + SECONDS_TO_BEGIN)

    def ended(self, ticket: int, *, has_run: bool) -> None:
        if sent := self._sent.pop(ticket, None):
            self._counts[sent.node] -= 1
        if has_run:
            self._still_since = None

    def survey(
        self, cores: Mapping[str, int], free: Mapping[str, float], begun: Collection[int], now: float
    ) -> Survey:
        for ticket in begun:
            if ticket in self._sent:
                self._sent[ticket].has_begun = True
        waiting = [ticket for ticket, sent in self._sent.items() if not sent.has_begun and now >= sent.due]
        lines = Counter(self._sent[ticket].node for ticket in waiting)
        # A node where a task waits has no room, whatever Ray counts there. Elsewhere Ray's counts lag, and it keeps
        # a worker for a while after its task, so a CPU that this build has lately left is not yet called free.
        seems = {
            node: count - (self._counts[node] - lines[node])
            if lines[node]
            else count - self._most[node] - int(free.get(node, count))
            for node, count in cores.items()
        }
        seems, self._most = {node: max(count, 0) for node, count in seems.items()}, self._counts.copy()
        taken = {
            node: count if lines[node] else min(count, self._seemed_taken.get(node, count))
            for node, count in seems.items()
        }
        self._seemed_taken, self._share = seems, {node: cores[node] - taken[node] for node in cores}
        return Survey(taken, waiting, self._stall(cores, free, now))

    def _stall(self, cores: Mapping[str, int], free: Mapping[str, float], now: float) -> str | None:
        if not self._sent or any(sent.has_begun for sent in self._sent.values()):
            self._still_since = None
            return None
        if self._still_since is None:
            self._still_since, self._patience = now, STALL_SECONDS
        if now - self._still_since < self._patience:
            return None
        self._patience += _REMINDER_SECONDS
        still = f"no task has begun for {now - self._still_since:.0f} s"
        if any(free.get(sent.node, 0) >= 1 for sent in self._sent.values()):
            return f"{still}, though CPUs are free. Ray starts no worker on them; its raylet.out may say why"
        total, spare = sum(cores.values()), sum(int(free.get(node, 0)) for node in cores)
        return f"{still}, and {total - spare} of its {total} CPUs are in use. `ray status` shows the demands on it"
