"""A private Ray on loopback that outlives one build, for measurements and tests."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from unittest import mock

import msgpack

from farm.dispatch.connection import START, relay_command


@contextlib.contextmanager
def standing_ray(slots: int = 2, *, through: Sequence[str] = ()) -> Iterator[str]:
    """Yields its address. Meanwhile this process's environment holds what is needed to join it.

    `through` is a command that runs its arguments, such as `taskset -c 0`.
    """
    with subprocess.Popen(
        [*through, *relay_command(None, slots)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as relay:
        assert relay.stdin is not None
        relay.stdin.write(START)
        message = next(msgpack.Unpacker(relay.stdout))
        if "fatal" in message:
            raise RuntimeError(message["fatal"])
        with mock.patch.dict(os.environ, message["join"]["environment"]):
            yield message["join"]["address"]
