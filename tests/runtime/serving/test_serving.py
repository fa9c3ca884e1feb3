"""A session in a server: threads, forks, descriptors, and a build that runs beside it."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import farm
from farm_runtime.bundle import folder
from farm_runtime.bundle.format import sealed
from farm_runtime.engines import iree_module
from farm_runtime.serving.executor import Executor
from tests.harness.building import command
from tests.releases.stored import RELEASED
from tests.runtime.serving.serving import IDS

ROOT = Path(__file__).parents[3]
PROGRAM = [sys.executable, "-m", "tests.runtime.serving.serving"]


def program(*arguments, prefix=(), timeout=300):
    ran = subprocess.run(
        [*prefix, *PROGRAM, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=timeout
    )
    assert ran.returncode == 0, ran.stderr
    return list(map(int, ran.stdout.split()))


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("threads", [1, 2])
def test_calls_from_two_threads_are_in_the_module_at_the_same_time(embedder, monkeypatch, threads):
    session = farm.load(embedder.bundle, threads=threads)
    feeds = [{"ids": np.arange(4) + n} for n in range(40)]
    expected = [session.run(None, each)[0] for each in feeds]
    both, contexts = threading.Barrier(2, timeout=60), []

    class Meeting:
        """Stands where the runtime's own context does, inside any lock."""

        def __init__(self, *given):
            self.real = real(*given)
            contexts.append(self)

        def invoke(self, function, *lists):
            if function.name == "main":
                both.wait()
            self.real.invoke(function, *lists)

    real = iree_module.runtime.VmContext
    monkeypatch.setattr(iree_module.runtime, "VmContext", Meeting)
    session = farm.load(embedder.bundle, threads=threads)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(
            list(pool.map(lambda each: session.run(None, each)[0], feeds)), expected
        )
    assert len(contexts) == 3, "one that loaded the weights, and one for each caller"


def test_variants_and_forked_children_use_one_packed_copy_of_a_weight(embedder):
    program("packs_once", embedder.bundle)


def test_calls_to_a_bundle_of_format_1_take_turns_and_stay_right():
    session = farm.load(RELEASED / "build/lookup", threads=1)
    feeds = [{"ids": np.full((1 + n % 2, 4), n % 15)} for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: session.run(None, each)[0], feeds))
    for each, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, session.run(None, each)[0])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_threads_and_the_affinity_mask_decide_the_pool(embedder):
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    assert program("count_threads", embedder.bundle, 2) == [2]
    assert program("count_threads", embedder.bundle, 1) == [0]
    assert program("count_threads", embedder.bundle, 0, prefix=one_core) == [0]


@pytest.mark.parametrize("threads", [-1, 1.5, "2", True])
def test_a_wrong_number_of_threads_is_refused(embedder, threads):
    with pytest.raises(farm.UsageError, match="expected threads as a whole number"):
        farm.load(embedder.bundle, threads=threads)


def test_a_call_leaves_its_thread_s_scheduling_as_it_was(embedder):
    before = os.sched_getscheduler(0), os.sched_getaffinity(0)
    farm.load(embedder.bundle, threads=2).run(None, IDS)
    assert (os.sched_getscheduler(0), os.sched_getaffinity(0)) == before


@pytest.mark.parametrize("threads", [1, 2])
def test_a_pre_fork_server(embedder, threads):
    program("pre_fork_server", embedder.bundle, threads)


def test_a_child_runs_after_a_verified_build_and_after_a_fallback_step(embedder, tmp_path):
    program("fork_after_a_verified_build", embedder.model, tmp_path)


def test_dropped_sessions_leave_nothing_open(embedder):
    assert program("load_run_and_drop", embedder.bundle, 100)[0] == 0


def test_many_variants_take_two_descriptors(embedder, tmp_path):
    bundle = shutil.copytree(embedder.bundle, tmp_path / "many")
    index = json.loads((bundle / "bundle.json").read_text())
    for number in range(61):
        index["variants"].append(index["variants"][0] | {"module": f"{number:02}" * 32})
        (bundle / f"{f'{number:02}' * 8}.vmfb").write_bytes(b"never chosen")
    (bundle / "bundle.json").write_text(json.dumps(sealed(index)))
    embedder.run(**IDS)  # The process's threads have descriptors too.
    before, session = descriptors(), farm.load(bundle)
    session.preload()
    assert descriptors() - before <= 2


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("moment", range(1, 5))
def test_a_bundle_that_is_replaced_while_it_opens_is_one_whole_version(
    embedder, tmp_path, monkeypatch, moment, is_deleted
):
    place, old = shutil.copytree(embedder.bundle, tmp_path / "bundle"), tmp_path / "old"
    opened, real = [], folder.Folder.open

    def replacing(self, name):
        opened.append(name)
        if len(opened) == moment:
            place.rename(old)
            shutil.copytree(RELEASED / "build/lookup", place)
            if is_deleted:
                shutil.rmtree(old)
        return real(self, name)

    monkeypatch.setattr(folder.Folder, "open", replacing)
    session = farm.load(place)
    expected, feeds = (RELEASED / "build/lookup", {"ids": np.ones((1, 4), int)}) if is_deleted else (old, IDS)
    np.testing.assert_array_equal(session.run(None, feeds)[0], farm.load(expected).run(None, feeds)[0])


def test_files_that_are_replaced_inside_the_folder_are_not_mixed(embedder, tmp_path, monkeypatch):
    place, real = shutil.copytree(embedder.bundle, tmp_path / "bundle"), folder.Folder.open
    (tmp_path / "index").write_bytes((place / "bundle.json").read_bytes())
    opened = []

    def replacing(self, name):
        opened.append(name)
        if name == "weights.irpa" and (tmp_path / "index").exists():
            (tmp_path / "index").replace(place / "bundle.json")
        return real(self, name)

    monkeypatch.setattr(folder.Folder, "open", replacing)
    farm.load(place)
    assert opened.count("bundle.json") == opened.count("weights.irpa") == 2


@pytest.mark.parametrize("moment", ["between calls", "cut short", "during a call"])
def test_weights_that_are_written_into_give_an_error_and_no_answer(embedder, tmp_path, monkeypatch, moment):
    weights = shutil.copytree(embedder.bundle, tmp_path / "bundle") / "weights.irpa"
    session, content, run = farm.load(weights.parent), weights.read_bytes(), Executor.run
    session.run(None, IDS)
    other = b"" if moment == "cut short" else content[:4096] + bytes(8) + content[4104:]

    def overwrite():
        weights.write_bytes(other)
        time.sleep(0.001)

    if moment == "during a call":
        monkeypatch.setattr(Executor, "run", lambda *given, **more: overwrite() or run(*given, **more))
    else:
        overwrite()
    for _ in range(2):
        with pytest.raises(farm.FarmError, match="overwritten while this session had it open"):
            session.run(None, IDS)


def test_weights_that_are_only_touched_go_on_serving(embedder, tmp_path):
    session = farm.load(shutil.copytree(embedder.bundle, tmp_path / "bundle"))
    expected = session.run(None, IDS)
    os.utime(tmp_path / "bundle/weights.irpa", (1, 1))
    np.testing.assert_array_equal(session.run(None, IDS), expected)


@pytest.mark.parametrize("missing", ["bundle", "input"])
def test_farm_run_says_in_one_line_what_is_missing(embedder, tmp_path, missing):
    bundle = tmp_path / "nowhere" if missing == "bundle" else embedder.bundle
    ran = command("run", bundle, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    assert (ran.returncode, len(ran.stderr.splitlines())) == (2, 1), ran.stderr


@pytest.mark.slow
def test_soak_of_sessions_that_are_loaded_run_and_dropped(embedder):
    descriptors_gained, megabytes_gained = program("load_run_and_drop", embedder.bundle, 20_000, timeout=3600)
    print(f"20,000 sessions: {descriptors_gained} descriptors and {megabytes_gained} MB gained")
    assert descriptors_gained == 0
    assert megabytes_gained < 20


@pytest.mark.slow
def test_soak_of_loads_beside_a_rebuilding_process(shop, tmp_path):
    """The versions differ in code and in weights, and their files are equally long, so a mix gives a third answer."""
    text = "g (int64[4] ids) => (float[4,64] y) {{ e = Gather(table, ids)\n y = {}(e, w) }}"
    models = [
        shop.save(
            text.format(op), {"table": np.full((9, 64), a, np.float32), "w": np.full(64, b, np.float32)}
        )
        for op, a, b in (("Add", 2, 3), ("Mul", 5, 7))
    ]
    arguments = ["rebuild_until_told", os.pathsep.join(map(str, models)), tmp_path, shop.folder / "cache"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*PROGRAM, *arguments], cwd=ROOT, **pipes) as builder:
        assert builder.stdout.readline() == "ready\n"
        results = (farm.load(tmp_path / "model").run(None, IDS)[0] for _ in range(10_000))
        answers = Counter(tuple(np.unique(result).tolist()) for result in results)
        builds = int(builder.communicate()[0])
    print(f"10,000 loads beside {builds} builds: {dict(answers)}")
    assert answers.keys() == {(5,), (35,)}
    assert builds > 20
