"""A driver that is killed while its jobs run on a real Ray."""

import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks.standing_ray import many_nodes
from tests.harness.faults import (
    Gate,
    RunningBuild,
    assert_right,
    chain,
    manifest,
    wait_until,
    wait_until_gone,
)

pytestmark = pytest.mark.slow


def test_a_killed_driver_leaves_the_earlier_bundles_and_nothing_on_the_worker(tmp_path):
    gate, places = Gate(tmp_path, "Tanh"), (tmp_path / "out", tmp_path / "cache")
    with tempfile.TemporaryDirectory() as scratch, many_nodes() as add_node:
        address, raylet = add_node(2, TMPDIR=scratch)
        models = [chain(tmp_path, name, "Relu") for name in "ab"]
        source = manifest(tmp_path, *models, share_weights=True, compiler=str(gate.path))
        with RunningBuild(source, *places, "--address", address) as build:
            build.ends_with(0)
        for name in "ab":
            chain(tmp_path, name, "Tanh")
        with RunningBuild(source, *places, "--address", address) as build:
            gate.holds(1)
            wait_until(lambda: len(list(Path(scratch).glob("farm-job-*"))) == 2)
            jobs = [each for each in raylet.children(recursive=True) if is_job(each)]
            build.process.kill()
        assert len(jobs) == 3  # With the one that they are forked from.
        wait_until_gone(jobs)
        wait_until(lambda: not list(Path(scratch).glob("farm-job-*")))
    assert_right(tmp_path / "out", *(chain(tmp_path, name, "Relu") for name in "ab"))


def is_job(process):
    try:
        return "farm.building.away.process" in process.cmdline()
    except psutil.NoSuchProcess:
        return False
