"""Programs that use a session as servers do. Each runs in a process of its own, where a hang or a crash is seen.

python -m tests.runtime.serving.serving NAME ARGUMENTS...
"""

import contextlib
import gc
import json
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import farm_runtime
from farm_runtime.bundle.format import read_index

IDS = {"ids": np.arange(4)}


def pre_fork_server(bundle, threads):
    """The parent loads and runs, then forks workers that accept on its socket, while its other thread runs on."""
    session = farm_runtime.load(bundle, threads=int(threads))
    session.preload()
    expected = {n: session.run(None, {"ids": np.arange(n)})[0].tolist() for n in range(1, 7)}
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            session.run(None, IDS)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    listener = socket.create_server(("127.0.0.1", 0))
    workers = []
    for number in range(3):
        if not (child := os.fork()):
            # One opens a session of its own. Each leaves by the usual way, which frees all that it inherited.
            own = session if number else farm_runtime.load(bundle)
            for _ in range(2):
                with listener.accept()[0] as client:
                    (y,) = own.run(None, {"ids": np.arange(client.recv(1)[0])})
                    client.sendall(json.dumps(y.tolist()).encode())
            sys.exit(0)
        workers.append(child)
    for length, answer in expected.items():
        with socket.create_connection(listener.getsockname()) as client:
            client.sendall(bytes([length]))
            np.testing.assert_allclose(json.load(client.makefile()), answer, atol=1e-6)
    stop.set()
    busy.join()
    assert [os.waitpid(child, 0)[1] for child in workers] == [0, 0, 0]
    assert session.run(None, IDS)[0].tolist() == expected[4]


def fork_after_a_verified_build(model, folder):
    import farm
    from tests.harness.local_workers import local_workers

    with local_workers():
        options = {"min_cluster_size": 1, "opt_out": ["MatMul"]}
        assert farm.build(model, output=folder, cache=Path(folder, "cache"), options=options, verify=True).ok
    bundle = Path(folder, Path(model).stem)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        expected = pool.apply(_answer, [bundle])
    session = farm_runtime.load(bundle)
    np.testing.assert_array_equal(session.run(None, IDS)[0], expected)
    if not (child := os.fork()):
        sys.exit(0 if np.array_equal(session.run(None, IDS)[0], expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def packs_once(bundle):
    """Once the first variant has packed the matrix, the others never read it again: it is blanked in the file."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(bundle, Path(folder, "bundle"))
        session, unpacked = farm_runtime.load(copy), farm_runtime.load(copy)
        expected = session.run(None, IDS)[0]
        (matrix,) = (each for each in read_index(copy).parameters if each.shape == (256, 256))
        before = (copy / "weights.irpa").stat()
        with (copy / "weights.irpa").open("r+b") as weights:
            weights.seek(matrix.offset)
            weights.write(bytes(matrix.length))
        os.utime(
            copy / "weights.irpa", ns=(before.st_atime_ns, before.st_mtime_ns)
        )  # So that it goes unseen.
        assert not unpacked.run(None, IDS)[0].any()
    for length in (2, 3):
        np.testing.assert_allclose(
            session.run(None, {"ids": np.arange(length)})[0], expected[:length], atol=1e-5
        )
    if not (child := os.fork()):
        sys.exit(0 if np.array_equal(session.run(None, IDS)[0], expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def count_threads(bundle, threads):
    farm_runtime.load(bundle, threads=int(threads)).run(None, IDS)
    # A thread names itself, which on a busy machine it may not have had the turn to do.
    while any("(running)" in status for status in _of_other_threads("status")):
        time.sleep(0.01)
    names = _of_other_threads("comm")
    print(sum(name.startswith("iree-worker") for name in names))


def load_run_and_drop(bundle, count):
    """Prints how many descriptors and how many MB it has gained since the first tenth."""
    expected, early = _answer(bundle), None
    for number in range(int(count)):
        assert np.array_equal(_answer(bundle, threads=1 if number % 4 == 3 else 2), expected)
        if number == int(count) // 10:
            early = _held()
    print(*(now - then for now, then in zip(_held(), early, strict=True)))


def rebuild_until_told(models, folder, cache):
    """Builds two versions of a model into one bundle in turn, until its input is closed."""
    import farm
    from tests.harness.local_workers import local_workers

    told = threading.Thread(target=sys.stdin.read)
    told.start()
    builds = 0
    with local_workers():
        while told.is_alive():
            model = models.split(os.pathsep)[builds % 2]
            assert farm.build(model, output=folder, cache=cache, options={"min_cluster_size": 1}).ok
            builds += 1
            if builds == 2:
                print("ready", flush=True)
    print(builds)


def _answer(bundle, **options):
    return farm_runtime.load(bundle, **options).run(None, IDS)[0]


def _of_other_threads(file):
    texts = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # One that Python has joined may still be ending.
            texts += [(task / file).read_text()] if int(task.name) != os.getpid() else []
    return texts


def _held():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(list(Path("/proc/self/fd").iterdir())), pages * os.sysconf("SC_PAGE_SIZE") // 10**6


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
