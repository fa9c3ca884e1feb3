"""Stays on the driver while a job runs on a worker, and answers its calls."""

import asyncio
import contextlib
import contextvars
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgpack

from farm import events
from farm.building.away.commission import (
    Commission,
    Outcome,
    Slot,
    Trouble,
    digest_to_match,
)
from farm.building.away.courier import Courier
from farm.building.away.read_ahead import ReadAhead
from farm.building.job.desk import DriverDesk
from farm.building.job.order import JobOrder
from farm.cache import Key
from farm.compiling.driver_context import DriverContext
from farm.compiling.ledger import shard_id
from farm.compiling.memo import noting_use
from farm.compiling.shelf import Outwait
from farm.dispatch.work import Work
from farm.reporting.report import CoreRecord
from farm.scheduling import Node
from farm_runtime.bundle.target import Target
from workers.messages.requests import Request

_PlainKey = tuple[str, Mapping[str, str]]
_ANSWERED_TOGETHER = {"claim": "look-up", "read": "look-up", "stage": "look-up", "compile": "compile"}
"""A job can seldom go on before it has all its answers of a kind, and each message is a call through Ray."""


class JobLostError(Exception):
    """Its process or its node is gone."""


class Escort:
    """Each method that starts with `on_` answers the calls with that verb. Those about files are the courier's."""

    def __init__(self, context: DriverContext, ahead: ReadAhead, desk: DriverDesk, order: JobOrder) -> None:
        self._ahead, self._first_read = ahead, list[Key]()
        self._context, self._order, self._job = context, order, order.job
        self._courier = Courier(order.job, desk, context.ledger)
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Outcome] = self._loop.create_future()
        self._loan: asyncio.Future[None] = self._loop.create_future()
        self._unpacker, self._has_spoken = msgpack.Unpacker(max_buffer_size=0), False
        self._answering: set[asyncio.Task[None]] = set()
        self._writes: list[asyncio.Future[None]] = []
        self._claims: dict[int, tuple[contextlib.ExitStack, Outwait]] = {}
        self._unanswered: Counter[str] = Counter()
        self._unsent, self._is_urgent, self._is_alone = bytearray(), False, False
        self.node: Node | None = None

    async def run(self, nodes: frozenset[str], *, wants_all: bool) -> Outcome:
        """On one of `nodes`, or on any if there are none."""
        context, job, lines = self._context, self._job, self._context.dispatcher.lines
        # On the driver's own machine, downloads go to the user's cache of them.
        files = await asyncio.to_thread(self._courier.offered, may_fetch=not context.dispatcher.is_private)
        line = outcome = None
        try:
            self._borrow("read", nodes, alone=wants_all)
            slot = await self._slot
            commission = Commission(
                order=replace(self._order, job=replace(job, inputs=(), in_memory=None)),
                host=context.host,
                digest=digest_to_match(context.digest_of(job)),
                slot=slot,
                wants_all=wants_all,
                **files,
            )
            with noting_use() as entries:
                self._variables = contextvars.copy_context()
            assert self.node is not None
            self._line = line = lines.open(self.node.id, self._hear, self._cut)
            lines.say(line, msgpack.packb(commission.pack()))
            outcome = await self._ended
        finally:
            if line is not None:
                lines.close(line, has_ended=outcome is not None)
            await self._let_go()
        outcome.made.entries += entries
        context.ledger.links += outcome.links
        return outcome

    async def on_end(self, outcome: bytes) -> None:
        self._ended.set_result(Outcome.unpack(outcome))

    async def on_event(self, kind: str, fields: list[Any]) -> None:
        self._context.listener(getattr(events, kind)(*fields))

    async def on_record(self, record: bytes) -> None:
        self._context.ledger.add(CoreRecord.unpack(record), {}, self._job.options.record_core)

    async def on_borrow(self, step: str, alone: bool) -> bytes:
        assert self.node is not None
        if self._loan.done() or alone != self._is_alone:
            self._borrow(step, frozenset([self.node.id]), alone=alone)
        return (await asyncio.shield(self._slot)).pack()

    async def on_give_back(self) -> None:
        self._loan.cancel()

    async def on_can_run(self, target: bytes) -> bool:
        return await self._context.can_run(Target.unpack(target))

    async def on_compile(self, key: _PlainKey, request: bytes) -> tuple[bytes, bool]:
        """Its last shard comes with a slot, in which to finish the plan. One that failed is told of at once."""
        result = await self._context.shards.compile(self._job, Key(*key), Request.unpack(request))
        if is_last := self._unanswered["compile"] == 1 and self._loan.done():
            slot = await self.on_borrow("plan", self._is_alone)
            self._unsent += msgpack.packb([None, None, slot])
        self._is_urgent |= is_last or result.verdict is None or result.verdict.objection is not None
        return result.pack(), shard_id(key[1]) in self._context.ledger.compiled

    async def on_run(self, request: bytes) -> bytes:
        return (await self._context.shards.run(self._job, Request.unpack(request))).pack()

    async def on_read(self, key: _PlainKey) -> dict[str, bytes | None]:
        self._first_read = self._first_read or [Key(*key)]
        return await self._ahead.read(self._first_read[0], Key(*key))

    async def on_write(self, key: _PlainKey, packed: bytes) -> None:
        self._writes.append(asyncio.ensure_future(self._context.shelf.write(Key(*key), packed)))

    async def on_claim(self, number: int, plain: _PlainKey) -> bool:
        is_ours, held = not self._context.shelf.is_claimed(key := Key(*plain)), contextlib.ExitStack()
        self._claims[number] = held, held.enter_context(self._context.shelf.claim(key))
        return is_ours

    async def on_outwait(self, number: int) -> None:
        await self._claims[number][1]()

    async def on_release(self, number: int) -> None:
        await asyncio.shield(asyncio.gather(*self._writes))
        self._claims.pop(number)[0].close()

    def _borrow(self, step: str, nodes: frozenset[str], *, alone: bool) -> None:
        async def slot(work: Work) -> Slot:
            done = await self._context.dispatcher.run(self._job.name, work)
            self.node = done.node
            return Slot(name=done.slot, share=done.share)

        self._loan.cancel()
        self._loan, self._is_alone, label = self._loop.create_future(), alone, f"{step} {self._job.name}"
        work = Work(uuid.uuid4().hex, label, alone=alone, is_urgent=True, nodes=nodes, lent_until=self._loan)
        self._slot = asyncio.create_task(slot(work))

    def _hear(self, data: bytes) -> None:
        self._has_spoken = True
        self._unpacker.feed(data)
        for ticket, verb, *arguments in self._unpacker:
            self._unanswered[_ANSWERED_TOGETHER.get(verb, verb)] += 1
            # They start in this order, so what needs no wait is done in order.
            task = self._loop.create_task(
                self._answer(ticket, verb, arguments), context=self._variables.copy()
            )
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, ticket: int | None, verb: str, arguments: list[Any]) -> None:
        trouble = value = None
        try:
            answer = getattr(self._courier, f"on_{verb}", None) or getattr(self, f"on_{verb}")
            value = await answer(*arguments)
        except Exception as error:
            trouble = Trouble.of(error)
            if ticket is None and not self._ended.done():
                self._ended.set_exception(error)
        self._unanswered[kind := _ANSWERED_TOGETHER.get(verb, verb)] -= 1
        if ticket is not None:
            self._unsent += msgpack.packb([ticket, trouble and trouble.pack(), value])
            if self._is_urgent or verb not in _ANSWERED_TOGETHER or not self._unanswered[kind]:
                self._context.dispatcher.lines.say(self._line, bytes(self._unsent))
                self._unsent, self._is_urgent = bytearray(), False

    def _cut(self, reason: str) -> None:
        def end() -> None:
            if not self._ended.done():
                self._ended.set_exception(JobLostError(reason, self._has_spoken))

        self._loop.call_soon(end)  # After the calls that came just before.

    async def _let_go(self) -> None:
        self._loan.cancel()
        for task in (*self._answering, self._slot):
            task.cancel()
        await asyncio.gather(*self._answering, self._slot, *self._writes, return_exceptions=True)
        for held, _ in self._claims.values():
            held.close()
