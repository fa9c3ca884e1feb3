"""`farm bench` and `farm profile` on a real bundle. Only what they measure is tested, never how fast it is."""

import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest

from farm.measuring import bench
from farm.measuring.workloads import workloads
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.errors import FarmError, UsageError
from tests.harness.building import Lab, command

MODEL = """
    g (float[N,64] x, float[64,64] w, bool[N,64] keep) => (float[N,64] y, float[?] found) <float zero = {0}> {
        [product] p = MatMul(x, w)
        [wave] s = Sin(p)
        found = Unique(s)
        [top] top = ReduceMax(found)
        [choice] y = Where(keep, s, top)
    }"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab")).build(MODEL)


def answer(*arguments):
    ended = command(*arguments)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_profile_has_every_cluster_and_each_kernels_nodes(built):
    result = json.loads(
        answer("profile", built.bundle, "--dim", "N=32", "--threads", 1, "--calls", 1, "--json")
    )
    (variant,) = result["variants"]
    assert variant["input_shapes"]["x"] == [32, 64]
    assert [cluster["shard"] for cluster in variant["clusters"]] == [
        each.shard for each in built.variant.graph
    ]
    assert all(cluster["seconds"] > 0 for cluster in variant["clusters"])
    assert {op for kernel in variant["kernels"] for op in kernel["ops"]} == {
        "MatMul",
        "Sin",
        "ReduceMax",
        "Where",
    }
    assert {node for kernel in variant["kernels"] for node in kernel["nodes"]} == {
        "product",
        "wave",
        "top",
        "choice",
    }
    parts = [variant["fallback_seconds"], variant["between_kernels_seconds"]]
    assert sum(parts) + sum(each["seconds"] for each in variant["kernels"]) == pytest.approx(
        variant["seconds"]
    )


def test_the_profile_as_text_cuts_its_tables(built):
    text = answer("profile", built.bundle, "--top", 1, "--calls", 2)
    assert "between kernels" in text and text.count("more; see --top") == 2


def test_the_bench_measures_both_sides_on_given_inputs(built, tmp_path):
    feeds = {
        "x": np.ones((5, 64), np.float32),
        "w": np.eye(64, dtype=np.float32),
        "keep": np.ones((5, 64), bool),
    }
    np.savez(tmp_path / "in.npz", **feeds)
    result = json.loads(answer("bench", built.bundle, "-i", tmp_path / "in.npz", "--seconds", 0, "--json"))
    (variant,) = result["variants"]
    assert variant["input_shapes"]["x"] == [5, 64]
    assert variant["ratio_range"][0] <= variant["ratio"] <= variant["ratio_range"][1]
    for side in (variant["bundle"], variant["onnxruntime"]):
        assert (
            0 < side["least_seconds"] <= side["p10_seconds"] <= side["median_seconds"] <= side["p90_seconds"]
        )
        assert side["first_answer_seconds"] > side["import_seconds"] > 0
        assert side["peak_memory_bytes"] >= side["memory_bytes"] > side["private_memory_bytes"] > 0


def run_bench(built, model=None):
    return bench.bench_bundle(
        built.bundle, sample=None, dims={}, target=None, model=model, threads=1, seconds=0
    )


def test_only_one_side_runs_at_a_time_and_neither_outlives_the_bench(built, monkeypatch):
    running, seen, send = set(), set(), subprocess.Popen.send_signal

    def watch(process, number):
        send(process, number)
        if number == signal.SIGCONT:
            assert not running
            running.add(process.pid)
            seen.add(process.pid)
        elif number == signal.SIGSTOP:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            running.remove(process.pid)

    monkeypatch.setattr(subprocess.Popen, "send_signal", watch)
    run_bench(built)
    assert len(seen) == 2 and not any(map(psutil.pid_exists, seen))


def test_a_side_that_fails_is_named(built, tmp_path):
    other = Lab(tmp_path).save("g (float[2] a) => (float[2] b) { b = Neg(a) }")
    with pytest.raises(FarmError, match="onnxruntime failed on these inputs"):
        run_bench(built, str(other))


def test_a_dim_that_the_bundle_lacks_is_refused(built):
    with pytest.raises(UsageError, match='no dim "batch"'):
        workloads(BundleFiles(built.bundle), None, {"batch": 2}, None)
