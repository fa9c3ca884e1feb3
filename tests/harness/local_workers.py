"""Real workers with no Ray: child processes that pay for their imports once, and serve build after build.

They are not forks of the test's process, because the threads of IREE and onnxruntime do not survive a fork.
"""

import asyncio
import atexit
import contextlib
import functools
import itertools
import socket
import subprocess
import sys
import threading
from collections import defaultdict

import msgpack

from farm.dispatch.workshop import Workshop
from tests.harness.fake_ray import FakeRay, LostError

_PROGRAM = """
import os, sys, msgpack
from workers import entry

answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
entry.warm_up()
exec(sys.argv[1], {})
for payload in msgpack.Unpacker(sys.stdin.buffer.raw, max_buffer_size=0):
    answers.write(msgpack.packb(entry.serve(payload)))
    answers.flush()
"""


class _Worker:
    def __init__(self, prelude):
        command = [sys.executable, "-P", "-c", _PROGRAM, prelude]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._answers = msgpack.Unpacker(self._process.stdout.raw, max_buffer_size=0)

    def ask(self, payload):
        with contextlib.suppress(OSError, StopIteration):
            self._process.stdin.write(msgpack.packb(payload))
            self._process.stdin.flush()
            return next(self._answers)
        raise LostError(f"the worker ended with status {self._process.wait()}")

    def end(self):
        self._process.kill()
        self._process.wait()


class _Jobs:
    """A real workshop. Each build numbers its lines from 0, so here they get other numbers."""

    def __init__(self, prelude):
        program = (
            f"{prelude}\nimport runpy\nrunpy.run_module('farm.building.away.process', run_name='__main__')"
        )
        self._workshop = Workshop((sys.executable, "-P", "-c", program))
        self._calls, self._lines, self._hearers = itertools.count(), {}, {}
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, ray, parts):
        loop = asyncio.get_running_loop()
        for line, data in parts:
            ours = self._lines.setdefault((loop, line), len(self._lines))
            self._hearers[ours] = loop, lambda data, line=line: ray.say(heard=[(line, data)])
            self._workshop.exchange(next(self._calls), msgpack.packb([(ours, data)]), False)

    def _listen(self):
        while True:
            for line, data in msgpack.unpackb(self._workshop.exchange(next(self._calls), b"\x90", True)):
                loop, hear = self._hearers[line]
                with contextlib.suppress(RuntimeError):  # That build is over.
                    loop.call_soon_threadsafe(hear, data)


_jobs = functools.cache(_Jobs)
_idle = defaultdict(list)


@atexit.register
def _end_idle_workers(sparing=()):
    for prelude in [prelude for prelude in _idle if prelude not in sparing]:
        for worker in _idle.pop(prelude):
            worker.end()


def local_workers(slots=1, *, prelude="", job_prelude="", hosts=None):
    """Within this block, `farm.build` in this process uses them.

    `prelude` is Python that each worker runs first, to plant a fault or a probe. `job_prelude` is the same for jobs.
    """

    async def serve(payload, _node):
        worker = _idle[prelude].pop() if _idle[prelude] else _Worker(prelude)
        try:
            answer = await asyncio.to_thread(worker.ask, payload)
        except BaseException:
            worker.end()
            raise
        _idle[prelude].append(worker)
        return answer

    if prelude:
        _end_idle_workers(sparing=("", prelude))
    nodes = dict.fromkeys(hosts or [socket.gethostname()], slots)
    return FakeRay(serve, lambda ray, _, parts: _jobs(job_prelude).tell(ray, parts), **nodes).in_place()
