"""Damaged caches, full disks, and builds that share a cache or an output folder."""

import os
import subprocess
import sys

import pytest

import farm
from farm.cache import Cache
from tests.harness.building import FARM
from tests.harness.faults import Gate, RunningBuild, assert_right, chain, manifest, report_in, unshare
from tests.harness.seaweedfs import BUCKET, s3_environment  # noqa: F401


def build(lab, source, output):
    return farm.build(source, output=lab.folder / output, cache=lab.cache, address=lab.address)


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda content: content[: len(content) // 2]])
def test_damaged_entries_are_misses_and_get_replaced(lab, damage):
    model = chain(lab.folder, "model", "Tanh")
    source = manifest(lab.folder, model)
    build(lab, source, "first")
    for entry in lab.cache.glob("*/*/*"):
        entry.write_bytes(damage(entry.read_bytes()))
    cache = Cache(lab.cache, warn=pytest.fail)
    assert cache.verify().damaged
    assert build(lab, source, "second").compiles == 1
    assert_right(lab.folder / "second", model)
    assert not cache.verify().damaged
    assert build(lab, source, "third").compiles == 0


def test_one_failed_job_does_not_stop_the_others_which_share_their_shards(lab):
    gate = Gate(lab.folder)
    gate.open()
    models = [chain(lab.folder, f"model{n}", *["Tanh"] * n) for n in range(1, 9)]
    broken = lab.folder / "broken.onnx"
    broken.write_bytes(b"not a model")
    done = lab.command(manifest(lab.folder, broken, *models, compiler=str(gate.path)))
    assert done.returncode == 1
    assert [job.status for job in report_in(lab.output).jobs] == ["failed", *["ok"] * len(models)]
    assert len(gate.arrivals) == report_in(lab.output).compiles == 1
    assert_right(lab.output, *models)


def test_two_builds_at_once_on_one_cache_and_one_output_folder(lab):
    gate, model = Gate(lab.folder), chain(lab.folder, "model", "Tanh")
    source = manifest(lab.folder, model, compiler=str(gate.path))
    arguments = (source, lab.output, lab.cache, "--address", lab.address)
    with RunningBuild(*arguments) as first, RunningBuild(*arguments) as second:
        gate.holds(2)
        gate.open()
        first.ends_with(0)
        second.ends_with(0)
    assert_right(lab.output, model)
    assert not Cache(lab.cache, warn=pytest.fail).verify().damaged
    assert not any(lab.output.glob(".farm/building-*"))


def on_a_small_disk(lab, kibibytes, *flags, filled=False, **options):
    """Builds with a tmpfs at `small/`, and then copies what it holds to `left/`."""
    (lab.folder / "small").mkdir()
    script = f"""
        mount -t tmpfs -o size={kibibytes}k none small || exit 99
        {"cat /dev/zero > small/filler 2> /dev/null" if filled else ""}
        "$@"; status=$?; cp -r small left; exit $status
    """
    command = [*unshare("--mount"), "sh", "-c", script, "sh", FARM, "build", "jobs.yaml", *flags]
    done = subprocess.run(command, cwd=lab.folder, capture_output=True, text=True, timeout=240, **options)
    assert "Traceback" not in done.stderr and "internal error" not in done.stdout + done.stderr
    return done.returncode, done.stdout + done.stderr


def test_a_full_cache_is_a_warning(lab):
    model = chain(lab.folder, "model", "Tanh")
    manifest(lab.folder, model)
    flags = ("-o", "out", "--cache", "small", "--address", lab.address)
    status, said = on_a_small_disk(lab, 4, *flags, filled=True)
    assert status == 0 and "No space left" in said
    assert_right(lab.output, model)


@pytest.mark.parametrize("filled", [False, True])
def test_a_full_output_disk_is_an_error_and_leaves_no_bundle(lab, filled):
    manifest(lab.folder, chain(lab.folder, "model", "Tanh"))
    flags = ("-o", "small/out", "--cache", "cache", "--address", lab.address)
    status, said = on_a_small_disk(lab, 8, *flags, filled=filled)
    assert status == 1 and "No space left" in said and "small/out" in said
    assert not (lab.folder / "left/out/model").exists()
    assert not any(lab.folder.glob("left/out/.farm/building-*"))


def test_a_full_temporary_disk_is_an_error_and_no_verdict_on_the_shard(lab):
    model = chain(lab.folder, "model", "Tanh")
    source = manifest(lab.folder, model)
    environment = {**os.environ, "TMPDIR": str(lab.folder / "small")}
    status, said = on_a_small_disk(lab, 8, "-o", "out", "--cache", "cache", env=environment)
    assert status == 1 and "No space left" in said, said
    build(lab, source, "out")
    assert_right(lab.output, model)


@pytest.mark.skipif(sys.prefix.startswith("/tmp/") or __file__.startswith("/tmp/"), reason="hides /tmp")
def test_no_room_for_rays_own_files_is_a_clear_error(tmp_path):
    chain(tmp_path, "model", "Tanh")
    script = 'mount --bind . /mnt && cd /mnt && mount -t tmpfs -o size=64k none /tmp && exec "$@"'
    flags = ("model.onnx", "--set", "min_cluster_size=1", "-o", "out", "--cache", "cache")
    done = subprocess.run(
        [*unshare("--mount"), "sh", "-c", script, "sh", FARM, "build", *flags],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": "/mnt"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 1
    assert "No space left in /tmp" in report_in(tmp_path / "out").jobs[0].error


@pytest.mark.slow
def test_two_machines_share_a_cache_on_s3(s3_environment, lab):  # noqa: F811
    model = chain(lab.folder, "model", "Relu", "Tanh")
    source, cache = manifest(lab.folder, model), f"s3://{BUCKET}/builds"
    for name, flags, counts in [
        ("reader", ("--cache-read-only", "--address", lab.address), (2, 0)),
        ("writer", ("--address", lab.address), (2, 0)),
        ("teammate", ("--cache-read-only",), (0, 2)),
    ]:
        with RunningBuild(source, lab.folder / name, cache, *flags) as running:
            running.ends_with(0)
        report = report_in(lab.folder / name)
        assert (report.compiles, report.cache_hits) == counts
        assert_right(lab.folder / name, model)
