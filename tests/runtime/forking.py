"""Programs that fork, or are interrupted, at awkward moments. Each runs in a process of its own.

python -m tests.runtime.forking NAME ARGUMENTS...
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time

import numpy as np

import farm_runtime

IDS = {"ids": np.arange(4)}
FORKS = {"python": os.fork, "c": ctypes.PyDLL(None).fork}
"""One from C, as uWSGI's is, runs none of Python's hooks."""


def in_child(work, fork="python"):
    """The child leaves by the usual way, which frees all that it inherited."""
    if not (child := FORKS[fork]()):
        signal.alarm(60)
        work()
        sys.exit(0)
    status = os.waitpid(child, 0)[1]
    assert status == 0, "the child hung" if status == signal.SIGALRM else status


def fork_from_c(bundle):
    held = [farm_runtime.load(bundle, threads=2)]
    expected = held[0].run(None, IDS)[0]
    in_child(lambda: np.testing.assert_array_equal(held[0].run(None, IDS)[0], expected), "c")
    in_child(
        lambda: np.testing.assert_array_equal(farm_runtime.load(bundle).run(None, IDS)[0], expected), "c"
    )
    in_child(held.clear, "c")


def fork_during_an_import(bundle):
    """Another thread's first fallback step is in the middle of onnxruntime's import."""
    session, has_begun = farm_runtime.load(bundle), threading.Event()

    def dawdle(event, arguments):
        if event == "import" and arguments[0].startswith("onnxruntime.") and not has_begun.is_set():
            has_begun.set()
            time.sleep(0.3)

    sys.addaudithook(dawdle)
    threading.Thread(target=session.run, args=(None, IDS)).start()
    assert has_begun.wait(60)
    in_child(lambda: session.run(None, IDS))


def fork_during_a_bound_call(bundle):
    """Another thread's first call with a binding is loading the code."""
    from farm_runtime.engines.iree_module import LoadedModule

    session, has_begun, has_forked = farm_runtime.load(bundle), threading.Event(), threading.Event()
    load = LoadedModule.__init__

    def dawdle(*given):
        if not has_begun.is_set():
            has_begun.set()
            has_forked.wait(60)
        load(*given)

    def call():
        binding = session.io_binding()
        binding.bind_cpu_input("ids", IDS["ids"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)

    LoadedModule.__init__ = dawdle
    threading.Thread(target=call, daemon=True).start()
    assert has_begun.wait(60)
    in_child(call)


def imports_that_a_fork_could_split(bundle):
    """Prints each module that a session imports while a fork would not wait for it."""
    from farm_runtime.forks import holding_off_forks

    def note(event, arguments):
        if event == "import" and not is_over and not holding_off_forks()._is_owned():
            print(arguments[0])

    is_over = False
    sys.addaudithook(note)
    session = farm_runtime.InferenceSession(bundle)
    for ids in (np.arange(4), np.arange(0), [1, 2]):
        session.run_with_ort_values(None, {"ids": ids})
    with contextlib.suppress(farm_runtime.InputError):
        session.run(None, {"ids": [100]})
    farm_runtime.load(bundle).get_outputs()
    is_over = True  # Python's own exit imports too.


def interrupted_first_call(bundle):
    """Ctrl-C arrives while the weights are packed, so Python sees it at whichever line comes next."""
    from farm_runtime.engines.iree_module import LoadedModule

    faulthandler.dump_traceback_later(60, exit=True)
    load, kept = LoadedModule._load, []

    def interrupting(frame, event, _):
        if event == "call":
            sys.setprofile(None)
            raise KeyboardInterrupt

    def then_interrupted(*given):
        state = load(*given)
        sys.setprofile(interrupting)
        return state

    LoadedModule._load = then_interrupted
    session = farm_runtime.load(bundle)
    try:
        session.run(None, IDS)
    except KeyboardInterrupt as error:
        kept.append(error)  # As the interpreter keeps one that nothing catches.
    LoadedModule._load = load
    assert kept
    np.testing.assert_array_equal(session.run(None, IDS)[0], farm_runtime.load(bundle).run(None, IDS)[0])
    assert threading.active_count() == 1


def cache_grown_by_a_child(bundle, fork):
    from examples.generate import InPlaceDecoder

    session = farm_runtime.load(bundle, threads=2)
    whole, shared = (InPlaceDecoder(session, 16, 40) for _ in range(2))
    tokens = whole.greedy([3, 1, 4, 1, 5])
    expected = [next(tokens) for _ in range(12)]
    tokens = shared.greedy([3, 1, 4, 1, 5])
    begun = [next(tokens) for _ in range(2)]

    def go_on():
        assert begun + [next(tokens) for _ in range(10)] == expected
        np.testing.assert_equal(shared._cache, whole._cache)

    in_child(go_on, fork)
    go_on()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
