"""Asks onnxruntime, a session or the stock runtime for answers, in processes that may crash."""

import multiprocessing
import resource
import signal
import subprocess
from pathlib import Path

import iree._runtime_libs
import numpy as np
import onnx

import farm
from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from workers.check.reference.adapting import clear_unused_rows

RUN_MODULE = str(Path(iree._runtime_libs.__file__).with_name("iree-run-module"))
_SECONDS, _BYTES = 30, 6 << 30


class Refusal(str):
    pass


class Crash(str):
    pass


def of_onnxruntime(model, calls):
    return _answers(_ask_onnxruntime, model, calls)


def of_session(bundle, calls):
    """One session takes them all, so it must work again after each refusal."""
    return _answers(_ask_session, bundle, calls)


def of_stock_runtime(folder, names, count, feeds):
    for name in names:
        np.save(folder / f"in{names.index(name)}.npy", feeds[name])
    inputs = [f"--input=@in{number}.npy" for number in range(len(names))]
    outputs = [f"--output=@out{number}.npy" for number in range(count)]
    command = ["prlimit", f"--as={_BYTES}", RUN_MODULE, "--flagfile=run.flags", *inputs, *outputs]
    try:
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return Crash(f"no end after {_SECONDS} s")
    if ran.returncode:
        return Refusal(ran.stderr[:300]) if ran.returncode > 0 else Crash(f"signal {-ran.returncode}")
    return [np.load(folder / f"out{number}.npy") for number in range(count)]


def _ask_onnxruntime(model):
    clear_unused_rows((proto := onnx.load(model)).graph)
    return Reference(proto.SerializeToString(), threads=1).run


def _ask_session(bundle):
    session = farm.load(bundle)
    return lambda feeds: session.run(None, feeds)


def _answers(opener, path, calls):
    context, found = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__, "farm_runtime.serving.session"])
    while len(found) < len(calls):
        reading, writing = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(opener, path, calls[len(found) :], writing))
        process.start()
        writing.close()
        try:
            while len(found) < len(calls):
                found.append(reading.recv())
        except EOFError:
            process.join()
            found.append(Crash(f"status {process.exitcode}"))
        process.join()
    return found


def _serve(opener, path, calls, pipe):
    run = opener(path)
    for feeds in calls:
        _limit()
        try:
            answer = run(feeds)
            pipe.send(
                answer if sum(each.nbytes for each in answer) < 1 << 26 else Refusal("too large to compare")
            )
        except (farm.FarmError, OnnxRuntimeError, MemoryError) as error:
            pipe.send(Refusal(f"{type(error).__name__}: {error}"))


def _limit():
    """A size may be as large as an integer, and code that never ends is a crash."""
    resource.setrlimit(resource.RLIMIT_AS, (_BYTES, _BYTES))
    signal.alarm(_SECONDS)
