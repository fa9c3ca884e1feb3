"""Whole jobs on workers: the same bundles as on the driver, wherever their files are and whatever dies."""

import itertools
import json
import socket
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import farm
from farm.building.away import placing
from farm.building.away.scratch import scratch_of_job, sweep_scratch
from farm.cli.summary import build_summary
from farm.events import Notice
from farm.measuring import latency
from farm_runtime.errors import UsageError
from tests.harness.building import parse
from tests.harness.fake_ray import FakeRay
from tests.harness.faults import wait_until
from tests.harness.local_workers import _Jobs, local_workers

STEPS = {"read", "plan", "link", "copy", "write", "verify"}
# A fault is planted by a file, so that one process of jobs serves all these tests.
FAULTS = """
import os, pathlib, signal, time
from farm.building.away import worker_context, worker_desk
from farm.building.job import making

def planted(desk, fault):
    return (pathlib.Path(desk._commission.order.job.model).parent / fault).exists()

def beginning(self, begin=making.Making.run):
    if planted(self._desk, "apart"):
        worker_desk._is_here, os.geteuid = (lambda _: False), (lambda: -1)
    if planted(self._desk, "full"):
        raise OSError(28, "No space left on device")
    if planted(self._desk, "tight"):
        worker_context.default_cap = lambda share: 1 if share < 1 else 1 << 40
        self._context.memory_cap = worker_context.default_cap(self._desk._commission.slot.share)
        self._desk.deliver = lambda: time.sleep(5 * (self._context.memory_cap == 1))
    return begin(self)

def delivering(self, deliver=worker_desk.WorkerDesk.deliver):
    deliver(self)
    for life in pathlib.Path(self._commission.order.job.model).parent.glob("death*"):
        life.unlink()
        os.kill(os.getpid(), signal.SIGKILL)

making.Making.run, worker_desk.WorkerDesk.deliver = beginning, delivering
"""


class Batch:
    """Two fine-tunes with external data, a sample and a gate."""

    def __init__(self, folder, cache):
        self.folder, self.cache, self.out = folder, cache, folder / "out"
        self.x = np.random.default_rng(0).standard_normal((2, 64), np.float32)
        np.savez(folder / "in.npz", x=self.x)
        self.weights = {name: self.train(name, seed) for seed, name in enumerate("ab")}

    def train(self, name, seed):
        model = parse("g (float[2,64] x) => (float[2,64] y) { p = MatMul(x, w) y = Relu(p) }")
        weight = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        (self.folder / f"{name}.data").unlink(missing_ok=True)
        onnx.save(model, self.folder / f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
        return weight

    def build(self, *, share=True, expect=None, hosts=("elsewhere",), **keywords):
        defaults = {
            "inputs": "in.npz",
            "expect": {"tolerance": 1e-3, **(expect or {})},
            "options": {"min_cluster_size": 1, "share_weights": share},
        }
        manifest = self.folder / "jobs.json"
        manifest.write_text(
            json.dumps({"defaults": defaults, "jobs": [{"model": f"{n}.onnx"} for n in "ab"]})
        )
        events = []
        with local_workers(2, job_prelude=FAULTS, hosts=hosts):
            places = {"output": self.out, "cache": self.cache, "address": "head:1"} | keywords
            report = farm.build(manifest, listener=events.append, verbose=True, **places)
        self.warnings = [each.message for each in events if isinstance(each, Notice) and each.is_warning]
        self.tasks = {record.task for record in report.core_usage.records}
        self.on_driver = [task.task for job in report.jobs for task in job.driver_tasks]
        return report

    def assert_right(self):
        for name, weight in self.weights.items():
            (y,) = farm.load(self.out / name).run(None, {"x": self.x})
            np.testing.assert_allclose(y, np.maximum(self.x @ weight, 0), atol=1e-4)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    assert Batch(folder, folder / "cache").build(share=False).ok
    return folder / "cache"


@pytest.fixture
def batch(tmp_path, cache):
    return Batch(tmp_path, cache)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("[ab]/*")}


@pytest.mark.parametrize("is_apart", [False, True], ids=["a shared folder", "through Ray"])
def test_workers_make_what_the_driver_would_and_each_shard_once(batch, is_apart):
    before = set(Path(tempfile.gettempdir()).glob("farm-job-*"))
    if is_apart:
        (batch.folder / "apart").touch()
    report = batch.build(cache=batch.folder / "cold")
    assert report.ok and not batch.warnings and not batch.on_driver
    assert batch.tasks == {*STEPS, "compile"} and (report.compiles, report.links) == (1, 1)
    assert [record.task for record in report.core_usage.records].count("compile") == 1
    assert {"read_model", "load_graph", "link", "write_bundle", "verify"} <= report.pass_times.keys()
    assert (report.driver.relayed_bytes > 4 * 64 * 64 * 4) == is_apart
    for job in report.jobs:
        assert [shard.origin for shard in job.variants[0].shards] == ["compiled"]
        assert [gate.passed for gate in job.variants[0].gates] == [True]
    batch.assert_right()
    assert batch.build(share=False, output=batch.folder / "own").ok and not batch.tasks
    assert files_in(batch.out) == files_in(batch.folder / "own") != {}
    wait_until(lambda: set(Path(tempfile.gettempdir()).glob("farm-job-*")) <= before)


def test_without_the_option_no_job_leaves_the_driver(batch, monkeypatch):
    monkeypatch.setattr(_Jobs, "tell", lambda *_: pytest.fail("a job was sent"))
    monkeypatch.setattr(placing, "_SECONDS_OF_IMPORTS", 0)
    report = batch.build(share=False)
    assert report.ok and batch.on_driver == ["verify"] * 2
    (line,) = (line for line in build_summary(report, batch.out) if "the driver was the limit" in line)
    assert "did 2 jobs itself" in line and "share_weights=true" in line
    assert not batch.build(share=False).driver.was_limit


@pytest.mark.parametrize("is_apart", [False, True], ids=["a shared folder", "through Ray"])
def test_only_what_has_changed_is_done_again(batch, is_apart):
    def verified(**keywords):
        report = batch.build(**keywords)
        jobs = {record.job for record in report.core_usage.records if record.task == "verify"}
        assert not batch.on_driver
        return jobs, [job.unchanged for job in report.jobs], report.ok

    if is_apart:
        (batch.folder / "apart").touch()
    assert verified() == ({"a", "b"}, [False, False], True)
    assert verified() == (set(), [True, True], True) and not batch.tasks
    assert verified(expect={"min_cosine": 0.5}) == (set(), [True, True], True)
    assert verified(expect={"outputs": "absent"}) == (set(), [True, True], False)
    batch.weights["b"] = batch.train("b", 7)
    assert verified() == ({"b"}, [True, False], True)
    batch.train("b", 7)  # As in a fresh checkout: other files, the same bytes.
    assert verified() == (set(), [True, False], True)
    np.savez(batch.folder / "in.npz", x=2 * batch.x)
    assert verified() == ({"a", "b"}, [True, True], True)
    batch.train("same", 0)
    assert verified(expect={"reference": "same.onnx"}) == ({"a", "b"}, [True, True], False)
    assert verified(expect={"reference": "same.onnx"}) == (set(), [True, True], False)
    batch.train("same", 7)
    report = batch.build(expect={"reference": "same.onnx"})
    assert [job.status for job in report.jobs] == ["failed", "ok"]
    batch.assert_right()


def test_a_link_to_other_data_is_a_change(batch):
    for seed in (0, 5):
        weight = batch.train("other", seed)
        (batch.folder / "other.data").rename(batch.folder / f"{seed}.data")
        (batch.folder / "a.data").unlink()
        (batch.folder / "a.data").symlink_to(f"{seed}.data")
        batch.weights["a"] = weight
        assert batch.build(share=False).ok
        batch.assert_right()


@pytest.mark.parametrize("deaths", [1, 4])
def test_the_earlier_bundle_survives_a_killed_job(batch, deaths):
    assert batch.build().ok
    newer = batch.train("a", 9)
    for number in range(deaths):
        (batch.folder / f"death{number}").touch()
    job = batch.build().jobs[0]
    assert "a lost its worker on elsewhere, and starts again" in batch.warnings[0]
    if deaths == 1:
        batch.weights["a"] = newer
    else:
        assert "lost its worker 4 times" in job.error
    batch.assert_right()
    assert not list(batch.out.glob(".farm/building-*"))


def test_the_driver_takes_back_what_a_worker_cannot_do(batch):
    (batch.folder / "full").touch()
    assert batch.build().ok and batch.on_driver == ["verify"] * 2
    assert batch.warnings == [
        "worker elsewhere could not do a job, so the driver does it: [Errno 28] No space left on device"
    ]
    batch.assert_right()


@pytest.mark.parametrize("dead", [["one"], ["one", "two"]], ids=["one node", "all nodes"])
def test_a_job_that_cannot_start_tries_another_node_before_the_driver(batch, monkeypatch, dead):
    def sending(ray, **message):
        if message.get("tell") in dead:
            return ray.say(cut=message["tell"], reason="planted")
        return send(ray, **message)

    send = FakeRay.send
    monkeypatch.setattr(FakeRay, "send", sending)
    assert batch.build(hosts=("one", "two")).ok
    assert (len(batch.on_driver), bool(batch.warnings)) == ((2, True) if len(dead) == 2 else (0, False))
    batch.assert_right()


def test_a_job_that_outgrows_its_share_of_memory_gets_the_node(batch):
    (batch.folder / "tight").touch()
    report = batch.build()
    assert report.ok and not batch.on_driver
    first, second = ([r for r in report.core_usage.records if r.job == name][-2:] for name in "ab")
    assert first[-1].end <= second[0].start or second[-1].end <= first[0].start


def test_an_error_on_a_worker_names_the_users_file(batch):
    (batch.folder / "apart").touch()
    np.savez(batch.folder / "in.npz", x=batch.x[:1])
    with pytest.raises(UsageError, match=f"{batch.folder}/in.npz: expected"):
        batch.build(jobs="a", cache=batch.folder / "cold")


def test_a_lone_job_leaves_the_driver_only_to_compile(batch):
    assert batch.build(jobs="a").ok and not batch.tasks and batch.on_driver == ["verify"]
    model = onnx.load(batch.folder / "b.onnx")
    model.graph.node[1].op_type = "Abs"
    onnx.save(model, batch.folder / "b.onnx")
    assert batch.build(jobs="b", inputs={"x": batch.x}).ok
    assert batch.tasks == {*STEPS, "compile"} and not batch.on_driver


@pytest.mark.slow
def test_latency_is_timed_afresh_on_a_node_that_does_nothing_else(batch):
    for _ in range(2):
        report = batch.build(expect={"max_latency_ms": 1000})
        records = report.core_usage.records
        timed = [record for record in records if record.task == "bench"]
        assert report.ok and len(timed) == 2 and not batch.on_driver
        for one in timed:
            assert not [r for r in records if r is not one and r.start < one.end and one.start < r.end]
    assert "verify" not in batch.tasks and report.jobs[0].variants[0].latency.host


def test_on_its_own_machine_the_driver_times(batch, monkeypatch):
    monkeypatch.setattr(latency.Timer, "time", lambda *_: (None, "skipped"))
    assert batch.build(bench=True, hosts=None).ok and sorted({*batch.on_driver}) == ["bench", "verify"]


def test_jobs_run_on_a_real_ray(batch, ray_address):
    manifest = {"jobs": [{"model": f"{name}.onnx", "inputs": "in.npz"} for name in "ab"]}
    (batch.folder / "real.json").write_text(json.dumps(manifest))
    places = {
        "output": batch.out,
        "cache": batch.cache,
        "options": {"min_cluster_size": 1, "share_weights": True},
    }
    report = farm.build(batch.folder / "real.json", address=ray_address, **places)
    assert report.ok and [record.task for record in report.core_usage.records].count("verify") == 2
    batch.assert_right()
    # With no Ray to be had, what needs no compile is still built.
    batch.weights["a"] = batch.train("a", 3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert farm.build(
            batch.folder / "real.json", address=f"127.0.0.1:{closed.getsockname()[1]}", **places
        ).ok
    batch.assert_right()


def test_a_private_ray_gets_jobs_only_when_that_saves_time(batch, monkeypatch):
    def sent(jobs, cpu_of_each):
        clock = itertools.count(0, cpu_of_each)
        monkeypatch.setattr(
            placing, "time", mock.Mock(monotonic=lambda: next(clock), process_time=lambda: next(clock))
        )
        listed = [{"name": f"copy{number}", "model": "a.onnx"} for number in range(jobs)]
        (batch.folder / "copies.json").write_text(
            json.dumps({"jobs": listed, "options": {"min_cluster_size": 1}})
        )
        with local_workers(2, job_prelude=FAULTS):
            report = farm.build(
                batch.folder / "copies.json", output=batch.out / str(cpu_of_each), cache=batch.cache
            )
        assert report.ok
        return len({record.job for record in report.core_usage.records})

    monkeypatch.setattr(placing, "usable_cores", lambda: 2)
    assert (sent(6, 0.01), sent(6, 100)) == (0, 2)


def test_what_a_dead_machine_left_is_swept_and_a_living_jobs_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "farm-job-dead/work").mkdir(parents=True)
    with scratch_of_job() as living:
        sweep_scratch()
        assert list(tmp_path.glob("*/*")) == [living] and living.parent.stat().st_mode & 0o077 == 0
