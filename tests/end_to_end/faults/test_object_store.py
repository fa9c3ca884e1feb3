"""Jobs whose models, samples and output are in a real S3 server."""

import signal
import subprocess
import sys

import pytest

import farm
from farm.stores.address import Address
from tests.farm.building.test_jobs_on_workers import cache  # noqa: F401
from tests.farm.output.test_store import StoredBatch
from tests.harness.seaweedfs import BUCKET, s3_environment  # noqa: F401

pytestmark = pytest.mark.slow

# Each object `death*` kills one process as it is about to upload the weights, which go last.
DYING = """
import os, signal
from farm.stores.address import Address, StoreError

def upload(self, file, upload=Address.upload):
    top = self.parent.parent.parent.parent
    for name in top.files() if self.name == "weights.irpa" else ():
        if name == "read-only":
            raise StoreError("access is denied")
        if name.startswith("death"):
            (top / name).remove()
            os.kill(os.getpid(), signal.SIGKILL)
    upload(self, file)

Address.upload = upload
"""


@pytest.fixture
def batch(s3_environment, cache, tmp_path):  # noqa: F811
    batch = StoredBatch(tmp_path, cache, f"s3://{BUCKET}/{tmp_path.name}")
    batch.prelude = DYING
    return batch


def test_workers_fetch_and_upload_by_themselves(batch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Address, "download", lambda self, *_: pytest.fail(f"the driver downloaded {self}"))
        report = batch.build(share=True)
        assert report.ok and batch.on_workers == ["a", "b"] and report.driver.relayed_bytes == 0
        before = batch.files("a")
        report = batch.build(share=True)
        assert [job.unchanged for job in report.jobs] == [True, True] and not report.core_usage.records
        batch.weights["b"] = batch.train("b", 7)
        report = batch.build(share=True, jobs="b")
        assert batch.on_workers == ["b"] and report.driver.relayed_bytes == 0
    assert batch.files("a") == before and len(batch.versions("b")) == 1
    batch.assert_right()
    assert farm.verify(f"{batch.out}/b").ok


def test_a_worker_that_may_only_read_goes_through_the_driver(batch):
    Address(f"{batch.url}/read-only").write(b"1")
    report = batch.build(share=True, jobs="a")
    assert batch.on_workers == ["a"] and report.driver.relayed_bytes > 0
    assert farm.verify(f"{batch.out}/a").ok


@pytest.mark.parametrize("deaths", [1, 4])
def test_the_earlier_bundle_survives_a_job_killed_in_mid_upload(batch, deaths):
    assert batch.build().ok
    newer = batch.train("a", 9)
    for number in range(deaths):
        Address(f"{batch.url}/death{number}").write(b"1")
    (job,) = batch.build(share=True, jobs="a").jobs
    assert not Address(f"{batch.url}/death{deaths - 1}").metadata()
    if deaths == 1:
        batch.weights["a"] = newer
    else:
        assert "lost its worker 4 times" in job.error
    assert len(batch.versions("a")) == 1
    batch.assert_right()


def test_the_next_build_clears_up_after_a_driver_killed_in_mid_upload(batch):
    assert batch.build().ok
    newer = batch.train("a", 9)
    Address(f"{batch.url}/death").write(b"1")
    places = {"output": batch.out, "cache": str(batch.cache)}
    script = f"{DYING}\nimport farm\nfarm.build({str(batch.folder / 'jobs.json')!r}, jobs='a', **{places})"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert len(batch.versions("a")) == 2
    batch.assert_right()
    batch.weights["a"] = newer
    assert batch.build().ok and len(batch.versions("a")) == 1 and not batch.files(".farm/building")
    batch.assert_right()


def test_a_missing_bucket_and_wrong_keys_are_told_before_any_work(batch, monkeypatch):
    with pytest.raises(farm.UsageError, match="there is no bucket s3://absent"):
        batch.build(output="s3://absent/out", listener=pytest.fail)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame")
    with pytest.raises(farm.UsageError, match=f"{batch.out}.*: access is denied") as raised:
        batch.build(listener=pytest.fail)
    assert "sesame" not in str(raised.value)
    with pytest.raises(farm.UsageError, match=r"a\.onnx: access is denied"):
        farm.plan(f"{batch.url}/a.onnx", cache=batch.cache)
