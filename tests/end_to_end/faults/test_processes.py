"""Workers, nodes and drivers that die in mid-build, and shards that pass their limits."""

import contextlib
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from benchmarks.standing_ray import many_nodes, standing_ray
from farm.dispatch.dispatcher import MAX_ATTEMPTS
from farm.targets import resolve_target
from tests.harness.building import command
from tests.harness.faults import (
    FEEDS,
    Gate,
    RunningBuild,
    assert_right,
    chain,
    kill_family,
    manifest,
    report_in,
    unshare,
    wait_until,
    wait_until_gone,
)


def building(lab, source, address=None):
    return RunningBuild(source, lab.output, lab.cache, "--address", address or lab.address)


def still_there(pids):
    wanted = set(map(int, pids))
    return [process for process in psutil.process_iter() if process.pid in wanted]


def idle_workers():
    """Of the newest Ray that this process has started."""
    relay = max(psutil.Process().children(), key=psutil.Process.create_time)
    with contextlib.suppress(psutil.Error):
        return [process for process in relay.children(recursive=True) if process.name() == "ray::IDLE"]


def test_a_killed_worker_costs_only_its_shard(lab):
    gate, model = Gate(lab.folder, "tanh"), chain(lab.folder, "model", "Relu", "Tanh")
    with building(lab, manifest(lab.folder, model, compiler=str(gate.path))) as build:
        compiler, child, worker, scratch = gate.holds()
        worker.kill()
        wait_until_gone([compiler, child])
        wait_until(lambda: not scratch.exists(), 30)
        gate.open()
        build.ends_with(0)
    assert len(gate.arrivals) == 2
    assert len(report_in(lab.output).core_usage.records) == 2
    assert_right(lab.output, model)


@pytest.mark.parametrize("moment", ["at work", pytest.param("while idle", marks=pytest.mark.slow)])
def test_a_stopped_worker_is_ended_and_its_shard_runs_again(tmp_path, moment):
    gate, model = Gate(tmp_path, "tanh"), chain(tmp_path, "model", "Tanh")
    source, output = manifest(tmp_path, model, compiler=str(gate.path), shard_time_limit=8), tmp_path / "out"
    # With one slot, the shard can run again only once Ray has the stopped worker's CPU back.
    with standing_ray(slots=1) as address:
        if moment == "while idle":
            (worker,) = wait_until(idle_workers)
            worker.suspend()
        with RunningBuild(source, output, tmp_path / "cache", "--address", address, "-q") as build:
            if moment == "at work":
                worker = gate.holds()[2]
                worker.suspend()
            gate.open()
            build.ends_with(0)
            assert moment != "at work" or "lost its worker" in build.said
        wait_until_gone([worker])
    assert_right(output, model)


def test_a_shard_that_kills_every_worker_fails_only_its_job(lab):
    gate = Gate(lab.folder, "tanh")
    deadly, sound = chain(lab.folder, "deadly", "Tanh"), chain(lab.folder, "sound", "Relu")
    with building(lab, manifest(lab.folder, deadly, sound, compiler=str(gate.path))) as build:
        for attempt in range(MAX_ATTEMPTS):
            gate.holds(attempt + 1)[2].kill()
        build.ends_with(1)
    assert f"lost its worker {MAX_ATTEMPTS} times" in report_in(lab.output).jobs[0].error
    assert not (lab.output / "deadly").exists()
    assert_right(lab.output, sound)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_a_killed_driver_leaves_nothing_and_the_next_build_resumes(lab, number):
    gate, model = Gate(lab.folder, "tanh"), chain(lab.folder, "model", "Relu", "Tanh")
    source, scratch = manifest(lab.folder, model, compiler=str(gate.path)), lab.folder / "scratch"
    scratch.mkdir()
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with RunningBuild(source, lab.output, lab.cache, "--slots", 2, env=environment) as build:
        home = gate.holds()[2].cwd()
        wait_until(lambda: sum(path.is_file() for path in lab.cache.glob("*/*/*")) >= 2)
        family = build.process.children(recursive=True)
        os.killpg(build.process.pid, number)
        build.ends_with(130 if number == signal.SIGINT else -number)
        wait_until_gone(family)
    assert home.startswith("/tmp/farm-") and not Path(home).exists()
    assert not any(scratch.iterdir())
    assert not (lab.output / "model").exists()

    gate.open()
    assert lab.command(source).returncode == 0
    report = report_in(lab.output)
    assert (report.compiles, report.cache_hits) == (1, 1)
    assert not any(lab.output.glob(".farm/building-*"))
    assert_right(lab.output, model)


def test_a_killed_driver_leaves_no_compiler_on_a_cluster(lab):
    gate = Gate(lab.folder)
    source = manifest(lab.folder, chain(lab.folder, "model", "Relu"), compiler=str(gate.path))
    with building(lab, source) as build:
        compiler, child, worker, scratch = gate.holds()
        (relay,) = build.process.children()
        build.process.kill()
        wait_until_gone([relay, worker, compiler, child])
    wait_until(lambda: not scratch.exists(), 30)


@pytest.mark.parametrize("victim", ["raylet", pytest.param("gcs_server", marks=pytest.mark.slow)])
def test_losing_the_private_ray_is_an_error_not_a_hang(tmp_path, victim):
    gate = Gate(tmp_path)
    source = manifest(tmp_path, chain(tmp_path, "model", "Relu"), compiler=str(gate.path))
    with RunningBuild(source, tmp_path / "out", tmp_path / "cache") as build:
        home = gate.holds()[2].cwd()
        family = build.process.children(recursive=True)
        next(p for p in psutil.process_iter(["name"]) if p in family and p.info["name"] == victim).kill()
        build.ends_with(1)
        wait_until_gone(family)
    assert "the local Ray" in report_in(tmp_path / "out").jobs[0].error
    assert not Path(home).exists()


def test_a_shard_past_its_time_limit_is_ended_with_its_children(lab):
    gate, model = Gate(lab.folder), chain(lab.folder, "model", "Tanh")
    built = lab.build(model, compiler=str(gate.path), shard_time_limit=2, max_retries=0)
    assert "shard_time_limit" in built.variant.fallbacks[0].reason
    built.assert_agrees(FEEDS)
    assert gate.arrivals
    wait_until_gone(still_there(child for _, child, *_ in gate.arrivals))

    gate.open()  # A limit says nothing about the shard, so it was not cached.
    assert lab.build(model, compiler=str(gate.path), max_retries=0).variant.fallback_nodes == 0


def test_the_memory_limit_counts_the_compilers_children(lab):
    greedy, pids = lab.folder / "greedy", lab.folder / "pids"
    # tail keeps a whole line in memory, and the line does not end.
    greedy.write_text(
        f"#!/bin/sh\n(head -c 1500M /dev/zero; sleep 600) | tail -n 1 &\necho $! >> {pids}\nwait\n"
    )
    greedy.chmod(0o755)
    model = chain(lab.folder, "model", "Tanh")
    built = lab.build(model, compiler=str(greedy), shard_memory_limit="700MiB", max_retries=0)
    assert "shard_memory_limit" in built.variant.fallbacks[0].reason
    built.assert_agrees(FEEDS)
    wait_until_gone(still_there(pids.read_text().split()))


@pytest.mark.slow
def test_nodes_join_and_die_in_mid_build(tmp_path):
    gate, model = Gate(tmp_path), chain(tmp_path, "model", "Relu", "Tanh")
    source, output = manifest(tmp_path, model, compiler=str(gate.path)), tmp_path / "out"
    with many_nodes() as add_node:
        address, _ = add_node()
        with RunningBuild(source, output, tmp_path / "cache", "--address", address) as build:
            gate.holds(1)
            _, raylet = add_node()
            gate.holds(2)
            kill_family(raylet)
            wait_until(lambda: "left; its shards go to the others" in build.said)
            gate.open()
            build.ends_with(0)
    assert len(gate.arrivals) == 3
    assert_right(output, model)


def other_iree(folder):
    """An import path that makes it seem that another release of IREE is installed."""
    (folder / "other/iree_base_compiler-3.0.0.dist-info").mkdir(parents=True)
    metadata = "Metadata-Version: 2.1\nName: iree-base-compiler\nVersion: 3.0.0\n"
    (folder / "other/iree_base_compiler-3.0.0.dist-info/METADATA").write_text(metadata)
    return os.pathsep.join(filter(None, [str(folder / "other"), os.environ.get("PYTHONPATH")]))


def test_a_cluster_of_another_version_is_refused_by_name(lab):
    source = manifest(lab.folder, chain(lab.folder, "model", "Relu"))
    done = lab.command(source, env={**os.environ, "PYTHONPATH": other_iree(lab.folder)})
    error = report_in(lab.output).jobs[0].error
    assert done.returncode == 1
    assert f"worker {os.uname().nodename} is refused" in error
    assert "iree-base-compiler" in error and "the driver has 3.0.0" in error


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["version", "missing"])
def test_the_others_do_a_refused_workers_share(tmp_path, fault):
    if fault == "missing":
        (tmp_path / "other/workers").mkdir(parents=True)
        (tmp_path / "other/workers/__init__.py").touch()
    path = other_iree(tmp_path) if fault == "version" else str(tmp_path / "other")
    model, output = chain(tmp_path, "model", "Relu", "Tanh"), tmp_path / "out"
    with many_nodes() as add_node:
        address, _ = add_node()
        add_node(PYTHONPATH=path)
        # The sound worker is held, or it might do both shards before the other has started.
        gate = Gate(tmp_path)
        source = manifest(tmp_path, model, compiler=str(gate.path))
        refusal = "it has iree-base-compiler 3.0.0" if fault == "version" else "not installed there"
        with RunningBuild(source, output, tmp_path / "cache", "--address", address) as build:
            wait_until(lambda: refusal in build.said)
            gate.open()
            build.ends_with(0)
    assert_right(output, model)


def test_a_worker_that_cannot_run_the_code_does_not_say_that_it_did(tmp_path):
    cpuinfo = Path("/proc/cpuinfo").read_text()
    if " avx2 " not in cpuinfo:
        pytest.skip("needs a CPU with AVX2 to hide")
    (tmp_path / "cpuinfo").write_text(re.sub(r" avx\w*", "", cpuinfo))
    older_cpu = [*unshare("--mount"), "sh", "-c", 'mount --bind "$0" /proc/cpuinfo && exec "$@"']
    model, output = chain(tmp_path, "model", "Tanh"), tmp_path / "out"
    with standing_ray(through=[*older_cpu, tmp_path / "cpuinfo"]) as address:
        places = ("-o", output, "--cache", tmp_path / "cache", "--address", address)
        command("build", manifest(tmp_path, model), *places)
    (shard,) = report_in(output).jobs[0].variants[0].shards
    assert shard.check == "passed_on_host"
    assert f"cpu={resolve_target('host').cpu}" in str(shard.key)
    assert_right(output, model)
