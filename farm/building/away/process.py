"""Forks a process for each job that the driver sends to this node. Its input is a socket, which brings their lines."""

import asyncio
import contextlib
import gc
import importlib
import os
import shutil
import signal
import socket
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

import msgpack
import psutil

from farm.building.away.caller import Caller
from farm.building.away.commission import Commission, Outcome, Trouble, UnfitWorkerError, digest_to_match
from farm.building.away.scratch import scratch_of_job, sweep_scratch
from farm.building.away.worker_context import WorkerContext
from farm.building.away.worker_desk import WorkerDesk
from farm.building.job.garbage import collecting_seldom
from farm.building.job.making import Making
from farm.building.job.order import Made
from farm.compiling import keys
from farm_runtime.records import Record
from workers.entry import warm_up
from workers.host.lifetime import die_with_parent
from workers.host.memory import die_first
from workers.host.watchdog import watchdog

_LATE_IMPORTS = (
    "farm.building.plans.planning",
    "farm.building.variants.sharing",
    "farm.verifying.declared",
    "farm.verifying.measure",
)
_READ_BYTES = 1 << 22
_MEMORY_POLL_SECONDS = 0.2


@collecting_seldom()
def serve(door: socket.socket) -> None:
    _get_ready()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the jobs.
    while lines := socket.recv_fds(door, 1, 1)[1]:
        if os.fork() == 0:
            door.close()
            _be_job(socket.socket(fileno=lines[0]))
        os.close(lines[0])


def _get_ready() -> None:
    """Pays once for what each job would pay for anew."""
    sweep_scratch()
    warm_up()
    gc.disable()
    for module in _LATE_IMPORTS:
        importlib.import_module(module)
    for record in Record.__subclasses__():
        record.model_rebuild(raise_errors=False)
    keys.measurer(), keys.PLANNER.digest
    gc.freeze()
    gc.enable()


def _be_job(line: socket.socket) -> NoReturn:
    with contextlib.ExitStack() as held:
        try:
            line.set_inheritable(False)
            os.setpgid(0, 0)
            die_with_parent()
            die_first()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            scratch = held.enter_context(scratch_of_job())
            tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
            os.environ["HF_HUB_CACHE"] = os.environ["HF_XET_CACHE"] = str(scratch / "hub")
            asyncio.new_event_loop().run_until_complete(_converse(line, scratch))
        except BaseException:
            traceback.print_exc()
        finally:
            # No thread is waited for, and no child is left. The scratch folder's guard then clears up.
            with contextlib.suppress(OSError):
                os.killpg(os.getpid(), signal.SIGKILL)
            os._exit(1)


async def _converse(line: socket.socket, scratch: Path) -> None:
    """Returns when the job is over, or the line has ended."""
    reader, writer = await asyncio.open_connection(sock=line, limit=_READ_BYTES)
    caller, commission = Caller(writer), asyncio.get_running_loop().create_future()

    async def listen() -> None:
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(_READ_BYTES):
                unpacker.feed(data)
                for message in unpacker:
                    caller.answered(*message) if commission.done() else commission.set_result(message)

    async def work() -> None:
        try:
            outcome = await _work(caller, Commission.unpack(await commission), scratch)
        except Exception as error:
            outcome = Outcome(trouble=Trouble.of(error))
        shutil.rmtree(scratch, ignore_errors=True)
        caller.tell("end", outcome.pack())
        await caller.finish()

    await asyncio.wait(map(asyncio.create_task, (listen(), work())), return_when=asyncio.FIRST_COMPLETED)


async def _work(caller: Caller, commission: Commission, scratch: Path) -> Outcome:
    job, made = commission.order.job, Made()
    if digest_to_match(keys.job_digest(job, commission.host)) != commission.digest:
        raise UnfitWorkerError(
            "its compile-farm, a library or a file that the options name is not the driver's"
        )
    context, desk = WorkerContext(caller, commission), WorkerDesk(caller, commission, scratch)
    making = asyncio.create_task(Making(context, desk, commission.order, made).run())
    with watchdog().allowing(job.options.shard_time_limit):
        while not (await asyncio.wait([making], timeout=_MEMORY_POLL_SECONDS))[0]:
            held = psutil.Process().memory_info()
            if held.rss - held.shared > context.memory_cap:
                return Outcome(lacked_memory=True)
    context.close_record()
    if trouble := (error := making.exception()) and Trouble.of(error):
        trouble = trouble.model_copy(update={"message": desk.with_drivers_paths(trouble.message)})
    return Outcome(made=made, trouble=trouble or None, links=context.ledger.links)


if __name__ == "__main__":
    serve(socket.socket(fileno=0))
