"""A real Ray of two nodes, shared with a program whose actors hold CPUs."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from benchmarks.standing_ray import many_nodes
from farm.dispatch.ray_settings import QUIET
from tests.harness.building import command
from tests.harness.faults import Gate, RunningBuild, assert_right, chain, manifest, report_in, wait_until

pytestmark = pytest.mark.slow

_OTHER_PROGRAM = """
import json, sys, ray
from ray.experimental.internal_kv import _internal_kv_list
from farm.dispatch.ray_internals import standing_request
from ray.autoscaler.sdk import request_resources

@ray.remote(num_cpus=1)
class Holder:
    def ready(self):
        pass

ray.init(sys.argv[1])
holders = []
for line in sys.stdin:
    if line == "hold\\n":
        holders.append(Holder.remote())
        ray.get(holders[-1].ready.remote())
    elif line == "release\\n":
        ray.kill(holders.pop())
    elif line.startswith("{"):
        request_resources(**json.loads(line))
    answer = standing_request() if line == "request\\n" else len(_internal_kv_list("compile-farm/"))
    print("answer", json.dumps(answer), flush=True)
"""


@contextlib.contextmanager
def shared_ray():
    """Yields its address, and a function that has the other program "hold" or "release" a CPU, or just "look".

    That gives the number of the build's marks. Arguments of `request_resources`, as JSON, make a "request".
    """
    with many_nodes() as add_node:
        add_node()
        address, _ = add_node()
        command, pipe = [sys.executable, "-c", _OTHER_PROGRAM, address], subprocess.PIPE
        with subprocess.Popen(command, env=os.environ | QUIET, stdin=pipe, stdout=pipe, text=True) as other:

            def tell(order):
                print(order, file=other.stdin, flush=True)
                return json.loads(
                    next(line for line in other.stdout if line.startswith("answer ")).split(None, 1)[1]
                )

            yield address, tell


def building(folder, address, *ops, **options):
    model = chain(folder, "model", *ops)
    source = manifest(folder, model, **options)
    return model, RunningBuild(source, folder / "out", folder / "cache", "--address", address)


def test_all_shards_run_on_the_node_that_has_room(tmp_path):
    with shared_ray() as (address, tell):
        tell("hold")
        model, build = building(tmp_path, address, "Relu", "Tanh", "Abs")
        with build:
            build.ends_with(0)
            assert "lost its worker" not in build.said
        assert tell("look") == 0
    assert len({record.slot for record in report_in(tmp_path / "out").core_usage.records}) == 1
    assert_right(tmp_path / "out", model)


def test_ray_counts_the_cpus_that_jobs_use(tmp_path):
    with shared_ray() as (address, tell):
        models = [chain(tmp_path, name, "Relu") for name in "ab"]
        source = manifest(tmp_path, *models, share_weights=True)
        # With nothing to compile, only lent slots leave marks. They last while each node starts its jobs' process.
        assert (
            command("build", source, "-o", tmp_path / "first", "--cache", tmp_path / "cache").returncode == 0
        )
        with RunningBuild(source, tmp_path / "out", tmp_path / "cache", "--address", address) as build:
            wait_until(lambda: tell("look") == 2 or build.process.poll() is not None)
            assert build.process.poll() is None
            build.ends_with(0)
        assert tell("look") == 0
    assert_right(tmp_path / "out", *models)


def test_a_full_cluster_is_explained_and_whichever_cpu_falls_free_is_used(tmp_path):
    gate = Gate(tmp_path)
    with shared_ray() as (address, tell):
        tell("hold"), tell("hold")
        model, build = building(tmp_path, address, "Relu", "Tanh", compiler=str(gate.path))
        with build:
            wait_until(lambda: "2 of its 2 CPUs are in use" in " ".join(build.said.split()))
            tell("release")
            gate.holds(1)
            assert tell("look") == 1
            gate.open()
            build.ends_with(0)
    assert len(gate.arrivals) == 2
    assert_right(tmp_path / "out", model)


@pytest.mark.parametrize("is_v2", [False, True], ids=["v1", "v2"])
def test_another_programs_request_to_the_autoscaler_stands(tmp_path, monkeypatch, is_v2):
    def requested():
        bundles = tell("request")
        return [each for each in bundles if "compile-farm" not in each[0]], len(bundles)

    monkeypatch.setenv("RAY_enable_autoscaler_v2", str(int(is_v2)))
    gate = Gate(tmp_path)
    with shared_ray() as (address, tell):
        tell(json.dumps({"bundles": [{"GPU": 2}], "bundle_label_selectors": [{"zone": "!in(a,b)"}]}))
        first = [[{"GPU": 2}, {"zone": "!in(a,b)"} if is_v2 else {}]]
        _, build = building(tmp_path, address, "Relu", "Tanh", "Abs", "Exp", compiler=str(gate.path))
        with build:
            gate.holds(2)
            wait_until(lambda: requested() == (first, 1 + 4))
            tell(json.dumps({"num_cpus": 1}))
            second = [[{"CPU": 1}, {}]]
            wait_until(lambda: requested() == (second, 4))
            gate.open()
            build.ends_with(0)
        wait_until(lambda: requested() == (second, 1))
