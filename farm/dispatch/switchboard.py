"""The relay's part in the lines: it keeps a `Workshop` on each node that runs jobs, and one call that waits there."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import msgpack

_SECONDS_FOR_AN_ANSWER = 0.01
"""The driver mostly answers at once. The call that takes its answer can then be the one that waits."""


@dataclass
class _Extension:
    actor: Any
    numbers: Iterator[int] = field(default_factory=itertools.count)


class Switchboard:
    def __init__(
        self,
        post: Callable[[Callable[[], None]], None],
        send: Callable[..., None],
        cut: Callable[[str, BaseException], None],
    ) -> None:
        """`post` has something done on the relay's main thread, which is the one that calls all else here."""
        self._post, self._send, self._cut = post, send, cut
        self._extensions: dict[str, _Extension] = {}
        self._unheard: dict[str, float] = {}
        """The nodes where no call waits, each with the time by which one must. The earliest is first."""

    @property
    def due(self) -> float:
        """When `listen` has something to do."""
        return next(iter(self._unheard.values()), math.inf)

    def tell(self, node: str, parts: object) -> None:
        if is_new := node not in self._extensions:
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

            there = NodeAffinitySchedulingStrategy(node, soft=False)
            placed = self._workshops.options(num_cpus=0, max_concurrency=2, scheduling_strategy=there)
            self._extensions[node] = _Extension(placed.remote())
        extension, waits = self._extensions[node], self._unheard.pop(node, None) is not None or is_new
        call = extension.actor.exchange.remote(next(extension.numbers), msgpack.packb(parts), waits)
        if waits:
            call.future().add_done_callback(lambda done: self._post(partial(self._hear, node, done)))

    def listen(self) -> None:
        while self.due <= time.monotonic():
            self.tell(next(iter(self._unheard)), [])

    @cached_property
    def _workshops(self) -> Any:
        import ray

        class Door:
            """It travels by value, so a node with another release of the farm, or with none, says so."""

            def __init__(self) -> None:
                from farm.dispatch.workshop import Workshop

                self._workshop = Workshop()

            def exchange(self, number: int, told: bytes, waits: bool) -> bytes | None:
                return self._workshop.exchange(number, told, waits)

        return ray.remote(Door)

    def _hear(self, node: str, done: Future[bytes]) -> None:
        if error := done.exception():
            del self._extensions[node]
            self._cut(node, error)
        else:
            self._unheard[node] = time.monotonic() + _SECONDS_FOR_AN_ANSWER
            self._send(heard=msgpack.unpackb(done.result()))
