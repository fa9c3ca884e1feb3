"""Real workers with no Ray: child processes that pay for their imports once, and serve build after build.

They are not forks of the test's process, because the threads of IREE and onnxruntime do not survive a fork.
"""

import asyncio
import atexit
import contextlib
import socket
import subprocess
import sys
from collections import defaultdict

import msgpack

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


_idle = defaultdict(list)


@atexit.register
def _end_idle_workers(sparing=()):
    for prelude in [prelude for prelude in _idle if prelude not in sparing]:
        for worker in _idle.pop(prelude):
            worker.end()


def local_workers(slots=1, *, prelude=""):
    """Within this block, `farm.build` in this process uses them.

    `prelude` is Python that each worker runs first, to plant a fault or a probe.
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
    return FakeRay(serve, **{socket.gethostname(): slots}).in_place()
