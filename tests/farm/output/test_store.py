"""Models, samples and outputs behind URLs, in fsspec's `memory://`, which is another one in each process."""

import errno
import json
import os
import subprocess
import sys
import uuid

import fsspec
import numpy as np
import onnx
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from typer.testing import CliRunner

import farm
from farm.cli.commands import app
from farm.output import lease, store
from farm.output.debug_files import reproducers_of
from farm.output.store import OutputStore
from farm.stores.address import Address, StoreError
from tests.farm.building.test_jobs_on_workers import FAULTS, Batch, cache  # noqa: F401
from tests.harness.local_workers import local_workers


class StoredBatch(Batch):
    """Its models, its sample and its output are below `url`."""

    prelude = FAULTS

    def __init__(self, folder, cache_folder, url):
        self.url, self.system = url, fsspec.url_to_fs(url, skip_instance_cache=True)[0]
        super().__init__(folder, cache_folder)
        self.out = f"{url}/out"
        self.put("in.npz")

    def put(self, name):
        self.system.put_file(str(self.folder / name), f"{self.url}/{name}")

    def train(self, name, seed):
        weight = super().train(name, seed)
        if not self.system.exists(f"{self.url}/{name}.onnx"):  # Later, only its external data changes.
            self.put(f"{name}.onnx")
        self.put(f"{name}.data")
        return weight

    def build(self, *, share=False, expect=None, **keywords):
        defaults = {
            "inputs": f"{self.url}/in.npz",
            "expect": {"tolerance": 1e-3, **(expect or {})},
            "options": {"min_cluster_size": 1, "share_weights": share},
        }
        jobs = [{"model": f"{self.url}/{name}.onnx"} for name in "ab"]
        (manifest := self.folder / "jobs.json").write_text(json.dumps({"defaults": defaults, "jobs": jobs}))
        with local_workers(2, job_prelude=self.prelude, hosts=["elsewhere"]):
            places = {"output": self.out, "cache": self.cache, "address": "head:1"} | keywords
            report = farm.build(manifest, verbose=True, **places)
        self.on_driver = [job.name for job in report.jobs if job.driver_tasks]
        self.on_workers = sorted({each.job for each in report.core_usage.records if each.task == "verify"})
        return report

    def files(self, folder=""):
        return Address(f"{self.out}/{folder}".rstrip("/")).files()

    def versions(self, job):
        return {name.partition("/")[0] for name in self.files(job) if "/" in name}

    def copy_down(self):
        """As a sync tool does that deletes nothing, and skips each file that it has."""
        for name, found in self.files().items():
            if not (file := self.folder / "copy" / name).exists():
                Address(f"{self.out}/{name}").download(file, found.size)
        return self.folder / "copy"

    def assert_right(self):
        copy = self.copy_down()
        for name, weight in self.weights.items():
            (y,) = farm.load(copy / name).run(None, {"x": self.x})
            np.testing.assert_allclose(y, np.maximum(self.x @ weight, 0), atol=1e-4)


@pytest.fixture
def batch(tmp_path, cache):  # noqa: F811
    batch = StoredBatch(tmp_path, cache, f"memory://{uuid.uuid4().hex}")
    yield batch
    batch.system.rm(batch.url, recursive=True)


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def test_only_what_has_changed_is_downloaded_and_uploaded(batch, monkeypatch):
    def built(**keywords):
        moved.clear()
        report = batch.build(**keywords)
        assert report.ok
        return [job.name for job in report.jobs if not job.unchanged], batch.on_driver

    def noting(transfer):
        return lambda self, *rest: (moved.append(self.name), transfer(self, *rest))

    moved = []
    for name in ("download", "upload"):
        monkeypatch.setattr(Address, name, noting(getattr(Address, name)))
    assert built() == (["a", "b"], ["a", "b"])
    batch.assert_right()
    assert built() == ([], []) and sorted(moved) == ["report.html", "report.json", "trace.json"]

    (first,) = batch.versions("b")
    mine = ["tokenizer.json", f"{first}/notes.txt", "older/weights.irpa"]
    for name in mine:
        Address(f"{batch.out}/b/{name}").write(b"mine")
    batch.weights["b"] = batch.train("b", 7)
    assert built() == (["b"], ["b"])
    assert [name for name in batch.files("b") if first in name] == [mine[1]] and {*mine} < {*batch.files("b")}
    batch.assert_right()

    np.savez(batch.folder / "in.npz", x=2 * batch.x)
    batch.put("in.npz")
    assert built() == ([], ["a", "b"]) and "weights.irpa" not in moved

    Address(f"{batch.out}/a/{batch.versions('a').pop()}/weights.irpa").write(b"damaged")
    assert built()[0] == ["a"]

    batch.train("same", 0)
    reference = {"jobs": "a", "expect": {"reference": f"{batch.url}/same.onnx"}}
    assert (built(**reference), built(**reference)) == (([], ["a"]), ([], []))
    batch.train("same", 1)
    assert not batch.build(**reference).ok


@pytest.mark.parametrize("is_copied", [False, True], ids=["by its URL", "copied down"])
def test_the_commands_open_it(batch, is_copied):
    assert batch.build().ok
    out, sample = batch.copy_down() if is_copied else batch.out, f"{batch.url}/in.npz"
    assert "agrees with onnxruntime" in command("verify", f"{out}/a", "-i", sample)
    assert "came from the cache" in command("explain", f"{out}/a")
    assert "is in cluster" in command("explain", f"{out}/a", "Relu")
    assert "run.flags" in command("export", f"{out}/a", "-o", batch.folder / "export")
    assert "y: float32 [2, 64]" in command("run", f"{out}/a", "-i", sample, "-o", batch.folder / "y.npz")
    command("diff", out, f"{out}/report.json")


def test_what_workers_cannot_reach_goes_through_the_driver(batch):
    report = batch.build(share=True)
    assert report.ok and (batch.on_workers, batch.on_driver) == (["a", "b"], [])
    assert report.driver.relayed_bytes > 4 * 64 * 64 * 4
    batch.assert_right()
    before = batch.files("a")
    assert batch.build(share=True).ok and not batch.on_workers
    np.savez(batch.folder / "in.npz", x=2 * batch.x)
    batch.put("in.npz")
    assert batch.build(share=True).ok and batch.on_workers == ["a", "b"] and batch.files("a") == before


def test_the_earlier_bundle_survives_a_failed_upload(batch, monkeypatch):
    def upload(self, file, upload=Address.upload):
        if self.name == "weights.irpa":
            raise StoreError("the line is down")
        upload(self, file)

    assert batch.build().ok
    before = batch.files("a")
    batch.train("a", 9)
    monkeypatch.setattr(Address, "upload", upload)
    assert batch.build().jobs[0].error == "the line is down" and batch.files("a") == before


def test_dead_builds_uploads_go_and_living_ones_stay(batch, monkeypatch):
    ended = subprocess.Popen([sys.executable, "-S", "-c", ""])
    ended.wait()
    here = lease._machine()
    leases = {
        "a": b"%s %d" % (here, ended.pid),
        "b": None,
        "c": b"%s %d" % (here, os.getpid()),
        "d": b"far 1",
    }
    for letter, content in leases.items():
        Address(f"{batch.out}/a/{letter * 12}-00000000/weights.irpa").write(b"half")
        if content:
            Address(f"{batch.out}/.farm/building/{letter * 12}").write(content)
    assert batch.build(jobs="a").ok
    assert {name[0] for name in batch.versions("a") if name.endswith("-00000000")} == {"c", "d"}
    monkeypatch.setattr(lease, "_LAPSE_SECONDS", 0)
    batch.train("a", 9)
    assert batch.build(jobs="a").ok and len(batch.versions("a")) == 1 and not batch.files(".farm/building")


def test_two_builds_that_commit_at_once_leave_one_whole_bundle(batch, monkeypatch):
    def overtaken(*arguments, next_marker=store.next_marker):
        monkeypatch.undo()
        assert batch.build(jobs="a").ok and len(batch.versions("a")) == 2
        return next_marker(*arguments)

    monkeypatch.setattr(store, "next_marker", overtaken)
    assert batch.build(jobs="a").ok and len(batch.versions("a")) == 1
    assert farm.verify(f"{batch.out}/a").ok


def test_reproducers_replace_a_builds_own_only(batch):
    with OutputStore(Address(batch.out)) as output:

        def replace(**files):
            return output.replace_files(lambda folder: reproducers_of(folder, "a"), files)

        assert replace(old=b"1", edited=b"1", same=b"1") == []
        (edited := output.path / "reproducers/a/edited").write(b"mine")
        assert replace(edited=b"2", same=b"2") == [str(edited)]
        assert (edited.read(), (edited.parent / "same").read()) == (b"mine", b"2")
        assert replace() == [] and [*batch.files("reproducers")] == ["a/edited"]


@pytest.mark.parametrize("name", ["report.html", "a/bundle.json"])
def test_a_users_file_in_the_way_is_an_error(batch, name):
    (mine := Address(f"{batch.out}/{name}")).write(b"mine")
    with pytest.raises(farm.UsageError, match=f"{mine} was not written by a build"):
        batch.build(jobs="a")
    assert mine.read() == b"mine"


def test_what_cannot_work_is_said_plainly(batch, monkeypatch):
    def refused(message, call, *arguments, **keywords):
        with pytest.raises(farm.UsageError, match=message) as raised:
            call(*arguments, **keywords)
        assert "sesame" not in str(raised.value)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, places = f"{batch.url}/a.onnx", {"cache": batch.cache}
    in_memory = onnx.load(batch.folder / "a.onnx")
    refused("build into a folder", farm.build, in_memory, output=batch.out, **places)
    refused("needs a folder on this machine", command, "clean", "jobs.yaml", "-o", batch.out)
    for url in ("memory://me:sesame@x/a.onnx", "memory://x/a.onnx?signature=sesame/b.c"):
        refused("no password and no query", farm.plan, url, **places)
        refused("no password and no query", batch.build, output=url)
        refused("no password and no query", batch.build, inputs=url)
    refused("no such model file", farm.plan, f"{batch.url}/absent.onnx", **places)
    refused("is not a bundle", farm.verify, f"{batch.out}/a")
    batch.system.rm(f"{batch.url}/a.data")
    refused(f'"a.data" is missing from {batch.url}', farm.plan, model, **places)
    monkeypatch.setattr(MemoryFileSystem, "get_file", full)
    refused("no room in the temporary folder .* set TMPDIR", farm.plan, model, **places)
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda _: __import__("absent_s3fs"))
    refused("needs a package that is missing.*extra `s3`", farm.build, in_memory, output="s3://bucket/out")


def test_in_a_store_without_tags_each_build_reads_the_model(tmp_path, cache):  # noqa: F811
    (tmp_path / "store").mkdir()
    batch = StoredBatch(tmp_path, cache, f"local://{tmp_path}/store")
    assert batch.build().ok
    batch.weights["a"] = batch.train("a", 9)
    assert not batch.build().jobs[0].unchanged and len(batch.versions("a")) == 1
    batch.assert_right()


def test_a_file_url_is_a_path(batch):
    out = batch.folder / "o ut"
    model, options = (batch.folder / "a.onnx").as_uri(), {"min_cluster_size": 1}
    report = farm.build(model, output=out.as_uri(), cache=batch.cache, options=options)
    assert report.jobs[0].model == str(batch.folder / "a.onnx") and (out / "a" / "bundle.json").exists()
