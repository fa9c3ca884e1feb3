"""Takes the place of the farm on an emulated node: sleeps as long as a task or a job's step took, and says the same.

It imports nothing of the project, so that dozens of workers fit on a small machine.
"""

import functools
import os
import queue
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgpack

_RECORDING = "recording.msgpack"
_STANDS_FOR = ("workers/entry.py", "farm/dispatch/workshop.py")


def install(folder: Path, shards: Mapping[str, bytes], jobs: Mapping[str, Any]) -> None:
    """Workers that have `folder` first on their import path then replay.

    `shards` has answers by `subject`. `jobs` has, by model, a job's `bundle` and its `script`, in which
    a number is the ticket of an answer that it got, and a list holds the calls that it made together.
    """
    for module in map(Path, _STANDS_FOR):
        (folder / module.parent).mkdir(parents=True)
        for package in module.parents[:-1]:
            (folder / package / "__init__.py").touch()
        shutil.copy(__file__, folder / module)
        (folder / module).with_name(_RECORDING).write_bytes(msgpack.packb({"shards": shards, "jobs": jobs}))


def subject(packed: bytes) -> str:
    """What a shard's task is about, which is the same for every copy of a job."""
    request = msgpack.unpackb(msgpack.unpackb(packed)["request"], strict_map_key=False)
    return f"{request['shard']['digest']} {request['recipe']['name']} {request['check']} {request['code'] is None}"


@functools.cache
def _recording() -> Any:
    return msgpack.unpackb(Path(__file__).with_name(_RECORDING).read_bytes())


def _meet(count: int) -> bytes:
    """Holds this worker until Ray has started that many."""
    folder = Path(__file__).with_name("present")
    folder.mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    _recording()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.5)
    return b""


def _slept(usage: dict[str, Any], start: float) -> dict[str, Any]:
    time.sleep(max(start + usage["cpu_seconds"] - time.time(), 0))
    return usage | {"start": start, "end": time.time(), "threads": 1}


def serve_under_watch(packed: bytes | None) -> bytes | None:
    if packed is None:
        return None
    if packed.isdigit():
        return _meet(int(packed))
    start, result = time.time(), msgpack.unpackb(_recording()["shards"][subject(packed)])
    replayed: bytes = msgpack.packb(result | {"usage": _slept(result["usage"], start)})
    return replayed


class Workshop:
    def __init__(self, *_: object) -> None:
        self._lines: dict[int, queue.SimpleQueue[bytes]] = {}
        self._heard: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._next, self._turn = 0, threading.Condition()

    def exchange(self, number: int, told: bytes, waits: bool) -> bytes | None:
        with self._turn:
            self._turn.wait_for(lambda: self._next == number)
            for line, data in msgpack.unpackb(told):
                if line not in self._lines:
                    self._lines[line] = queue.SimpleQueue()
                    threading.Thread(target=self._serve, args=(line,), daemon=True).start()
                self._lines[line].put(data)
            self._next += 1
            self._turn.notify_all()
        if not waits:
            return None
        packed: bytes = msgpack.packb(
            [self._heard.get(), *(self._heard.get() for _ in range(self._heard.qsize()))]
        )
        return packed

    def _messages(self, line: int) -> Iterator[Any]:
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        while data := self._lines[line].get():
            unpacker.feed(data)
            yield from unpacker

    def _serve(self, line: int) -> None:
        try:
            self._replay(line)
        finally:
            self._heard.put((line, b""))

    def _replay(self, line: int) -> None:
        answers: dict[int, Any] = {}
        messages, stages = self._messages(line), []
        if (first := next(messages, None)) is None:
            return
        commission = msgpack.unpackb(first, strict_map_key=False)
        job = commission["order"]["job"]
        recorded = _recording()["jobs"][job["model"]]
        for turn in recorded["script"]:
            if isinstance(turn, int):
                while turn not in answers:
                    ticket, _, answers[ticket] = next(messages)
                continue
            said = bytearray()
            for ticket, verb, *arguments in turn:
                if verb == "record":
                    record = _slept(msgpack.unpackb(arguments[0]), time.time())
                    arguments = [msgpack.packb(record | {"job": job["name"]})]
                elif verb == "stage":
                    stages.append(ticket)
                elif verb == "end":
                    for file in Path(recorded["bundle"]).iterdir():
                        os.link(file, Path(answers[stages[0]][0], file.name))
                said += msgpack.packb([ticket, verb, *_of_its_own(verb, arguments, job["name"])])
            self._heard.put((line, bytes(said)))


def _of_its_own(verb: str, arguments: list[Any], job: str) -> list[Any]:
    """Gives a copy keys of its own, so that it shares no work with the others."""
    if verb == "compile":
        request = msgpack.unpackb(arguments[1], strict_map_key=False)
        arguments = [arguments[0], msgpack.packb(request | {"key": f"{job} {request['key']}"})]
    if (place := {"read": 0, "write": 0, "compile": 0, "claim": 1}.get(verb)) is not None:
        kind, ingredients = arguments[place]
        return [*arguments[:place], [kind, ingredients | {"copy": job}], *arguments[place + 1 :]]
    return arguments
