"""Two real Ray nodes, of which only one has a GPU: Mesa's, which runs on the CPU. The driver has none."""

import os
from unittest import mock

import pytest

from benchmarks.standing_ray import many_nodes
from tests.harness.building import command
from tests.harness.emulation import NO_GPU, software_vulkan
from tests.harness.faults import chain, manifest, report_in

pytestmark = pytest.mark.slow

OPS = ("Tanh", "Abs", "Neg", "Sigmoid")


def named(folder, host):
    """The environment of a node that gives this as its host's name."""
    (folder / host).mkdir()
    (folder / host / "sitecustomize.py").write_text(f"import socket\nsocket.gethostname = lambda: {host!r}\n")
    return {"PYTHONPATH": str(folder / host)}


@pytest.fixture
def add_node(tmp_path):
    """Takes a host's name and its environment, and gives the Ray cluster's address."""
    with mock.patch.dict(os.environ, NO_GPU), many_nodes() as add:
        yield lambda host, environment: add(1, **environment, **named(tmp_path, host))[0]


def build(folder, address, *ops, flags=(), **options):
    source = manifest(folder, chain(folder, "model", *ops), **options)
    places = ("-o", folder / "out", "--cache", folder / "cache", "--address", address)
    done = command("build", source, "--target", "vulkan", *places, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    return report_in(folder / "out")


def checks(report):
    return [(shard.check, shard.checked_on) for shard in report.jobs[0].variants[0].shards]


def hosts(report, task):
    return {record.host for record in report.core_usage.records if record.task == task}


def test_a_vulkan_job_is_checked_on_the_node_that_can_run_it(tmp_path, add_node):
    mesa, address = software_vulkan(), add_node("plain", NO_GPU)
    assert checks(build(tmp_path, address, OPS[0])) == [("passed_on_host", "plain")]

    add_node("gpu", mesa)
    report = build(tmp_path, address, OPS[0])
    assert checks(report) == [("passed", "gpu")] and not hosts(report, "compile")

    report = build(tmp_path, address, *OPS)
    assert checks(report) == [("passed", "gpu")] * len(OPS)
    assert "plain" in hosts(report, "compile") and hosts(report, "check") == {"gpu"}

    report = build(tmp_path, address, *OPS)
    assert checks(report) == [("passed", "gpu")] * len(OPS) and not hosts(report, "check")


def test_with_share_weights_each_variant_is_verified_and_timed_where_it_can_run(tmp_path, add_node):
    address, _ = add_node("plain", NO_GPU), add_node("gpu", software_vulkan())
    gates = ("--expect", "tolerance=0.001", "--expect", "max_latency_ms=1000")
    (job,) = build(tmp_path, address, *OPS[:2], flags=("--target", "host", *gates), share_weights=True).jobs
    vulkan, host = job.variants
    assert [(shard.check, shard.checked_on) for shard in vulkan.shards] == [("passed", "gpu")] * 2
    assert (vulkan.accuracy.host, vulkan.latency.host, host.accuracy.host) == ("gpu",) * 3
    assert [gate.passed for variant in job.variants for gate in variant.gates] == [True] * 4
    assert vulkan.verified.ok and not job.driver_tasks
