"""The driver's end of the pipes to the process that talks to Ray."""

import asyncio
import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from typing import Any

import msgpack

START: bytes = msgpack.packb({"start": True})
_GOODBYE_SECONDS = 15
_PIPE_BYTES = 1 << 20


def address_of_own_ray() -> str | None:
    """Of the Ray that the calling program has already joined, if any."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    if (client := ray.util.client.ray).is_connected():
        return f"ray://{client.get_context().client_worker._conn_str}"
    return str(ray.get_runtime_context().gcs_address)


def relay_command(address: str | None, slots: int | None) -> list[str]:
    """-P keeps the current folder, with any `workers/` of its own, off the import path."""
    return [sys.executable, "-P", "-m", "farm.dispatch.ray_relay", address or "", str(slots or 0)]


class Connection:
    def __init__(self, address: str | None, slots: int | None, *, verbose: bool) -> None:
        self._log = None if verbose else tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, the relay gets no Ctrl-C: it ends when its input does.
        self._process = subprocess.Popen(
            relay_command(address, slots),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):  # A large message then crosses in one write.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._writer: asyncio.WriteTransport | None = None

    def start_private_ray(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # `messages` tells of a relay that has ended.
            os.write(self._process.stdin.fileno(), START)

    async def messages(self) -> AsyncIterator[dict[str, Any]]:
        """Ends with a `fatal` message when the relay does. Nothing may be sent before the first one."""
        assert self._process.stdout is not None
        loop, readable, pipe = asyncio.get_running_loop(), asyncio.Event(), self._process.stdout.fileno()
        self._writer, _ = await loop.connect_write_pipe(asyncio.Protocol, self._process.stdin)
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        os.set_blocking(pipe, False)
        loop.add_reader(pipe, readable.set)
        try:
            while await readable.wait():
                readable.clear()
                # All that has come, at once. A stream takes 256 KiB in each turn of a busy loop, while slots idle.
                with contextlib.suppress(BlockingIOError):
                    while chunk := os.read(pipe, _PIPE_BYTES):
                        unpacker.feed(chunk)
                        for message in unpacker:
                            yield message
                    break
        finally:
            loop.remove_reader(pipe)
            self._process.stdout.close()
        yield {"fatal": self._last_words()}

    def send(self, **message: Any) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(msgpack.packb(message))

    async def close(self) -> None:
        """Returns once every process of a private Ray is gone."""
        if self._writer is not None and not self._writer.is_closing():
            self._writer.abort()
        await asyncio.to_thread(self.end)

    def end(self) -> None:
        """`close`, outside the event loop, for a connection that is closed already or was never listened to."""
        if self._writer is None:
            assert self._process.stdin is not None
            self._process.stdin.close()
        try:
            self._process.wait(_GOODBYE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._log is not None:
            self._log.close()

    def _last_words(self) -> str:
        if self._log is None:
            return "its process ended"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"its process ended: {lines[-1][:300]}" if lines else "its process ended"
