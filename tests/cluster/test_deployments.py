"""The other ways to reach a cluster: Ray Jobs, Ray Client, and an autoscaler. `make test-ray` runs these."""

import contextlib
import importlib.util
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from farm.dispatch.ray_settings import LOOPBACK, QUIET
from tests.harness.building import FARM
from tests.harness.faults import (
    Gate,
    RunningBuild,
    assert_right,
    chain,
    kill_family,
    manifest,
    report_in,
    wait_until,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        any(name != "lo" and stats.isup for name, stats in psutil.net_if_stats().items()),
        reason="Ray's dashboard is started only where nothing can leave the machine: run `make test-ray`",
    ),
    pytest.mark.skipif(not importlib.util.find_spec("grpc"), reason="needs ray[default,client]"),
]

RAY = Path(sys.executable).with_name("ray")
HEAD, CLIENT_PORT, DASHBOARD_PORT = "127.0.0.1:6379", 10001, 8265
_SMALL_STORE = 80_000_000
_FOR_A_BUSY_MACHINE = {
    "RAY_worker_niceness": "0",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # Or the server that is forked for a client may die in gRPC's handlers.
    "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "120",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "120",
}


@dataclass
class Head:
    process: psutil.Popen
    environment: dict

    def run(self, *command, **options):
        done = subprocess.run(
            list(map(str, command)),
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=600,
            **options,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @property
    def nodes(self):
        count = 0
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                is_raylet = child.name() == "raylet" != child.parent().name()  # Not one that is forking.
                count += is_raylet and child.status() != psutil.STATUS_ZOMBIE
        return count


@contextlib.contextmanager
def started_head(*flags, **variables):
    with tempfile.TemporaryDirectory(dir="/tmp") as home, Path(home, "said").open("w") as said:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex()}
        path = {"PATH": f"{RAY.parent}{os.pathsep}{os.environ['PATH']}"}
        environment = os.environ | QUIET | LOOPBACK | _FOR_A_BUSY_MACHINE | own | path | variables
        command = [RAY, "start", "--head", "--block", f"--object-store-memory={_SMALL_STORE}", *flags]
        process = psutil.Popen(command, env=environment, cwd=home, stdout=said, stderr=said)
        try:
            wait_until(lambda: "--block" in Path(said.name).read_text() or process.poll() is not None)
            assert process.poll() is None, Path(said.name).read_text()
            yield Head(process, environment)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                kill_family(process)
            for log in Path(home).glob("ray/session_latest/logs/monitor.*"):
                print(log.read_text()[-3000:])  # The autoscaler's, which pytest shows if the test fails.


def answers(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


def test_a_job_builds_on_the_cluster_that_it_was_submitted_to(tmp_path):
    jobs, output = tmp_path / "jobs", tmp_path / "bundles"
    jobs.mkdir()
    model = chain(jobs, "model", "Relu", "Tanh")
    manifest(jobs, Path(model.name))
    with started_head("--num-cpus=3", "--include-dashboard=true") as head:
        wait_until(lambda: answers(DASHBOARD_PORT))
        submit = (
            RAY,
            "job",
            "submit",
            "--address",
            f"http://127.0.0.1:{DASHBOARD_PORT}",
            "--working-dir",
            jobs,
        )
        head.run(*submit, "--", "farm", "build", "jobs.yaml", "--address", "auto", "-o", output)
    assert report_in(output).core_usage.slots == 3
    assert_right(output, model)


_CLIENT_PROGRAM = """
import sys, farm, ray

ray.init(sys.argv[1])
notices = []
assert farm.build(sys.argv[2], output=sys.argv[3], cache="another cache", listener=notices.append).ok
assert any(f"joining Ray at {sys.argv[1]}" in str(notice) for notice in notices), notices
assert ray.get(ray.remote(lambda: "still here").remote()) == "still here"
"""


@pytest.mark.parametrize("caller", ["command", "program"])
def test_a_client_builds_from_outside_the_cluster(tmp_path, caller):
    model, output = chain(tmp_path, "model", "Relu", "Tanh"), tmp_path / "out"
    source, address = manifest(tmp_path, model), f"ray://127.0.0.1:{CLIENT_PORT}"
    flags = ("--num-cpus=1", "--include-dashboard=false", f"--ray-client-server-port={CLIENT_PORT}")
    with started_head(*flags) as head:
        wait_until(lambda: answers(CLIENT_PORT))
        if caller == "command":
            head.run(FARM, "build", source, "--address", address, "-o", output, "--cache", tmp_path / "cache")
        else:
            head.run(sys.executable, "-c", _CLIENT_PROGRAM, address, source, output, cwd=tmp_path)
    assert [record.slot[-2:] for record in report_in(output).core_usage.records] == ["/0", "/0"]
    assert_right(output, model)


def test_a_clients_jobs_run_on_the_cluster(tmp_path):
    models = [chain(tmp_path, name, "Relu") for name in "ab"]
    source, address = manifest(tmp_path, *models, share_weights=True), f"ray://127.0.0.1:{CLIENT_PORT}"
    flags = ("--num-cpus=1", "--include-dashboard=false", f"--ray-client-server-port={CLIENT_PORT}")
    with started_head(*flags) as head:
        wait_until(lambda: answers(CLIENT_PORT))
        head.run(FARM, "build", source, "--verify", "--address", address, "-o", tmp_path / "out")
    assert [record.task for record in report_in(tmp_path / "out").core_usage.records].count("verify") == 2
    assert_right(tmp_path / "out", *models)


_FIRST_SERVER_DIES = """
import os, sys

if "--mode=specific-server" in sys.orig_argv and not os.path.exists(__file__ + ".died"):
    open(__file__ + ".died", "w").close()
    os._exit(1)
"""


def test_a_client_connects_again_if_the_server_forked_for_it_dies(tmp_path):
    model, output, site = chain(tmp_path, "model", "Relu", "Tanh"), tmp_path / "out", tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(_FIRST_SERVER_DIES)
    flags = ("--num-cpus=1", "--include-dashboard=false", f"--ray-client-server-port={CLIENT_PORT}")
    with started_head(*flags, PYTHONPATH=str(site), RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S="20") as head:
        wait_until(lambda: answers(CLIENT_PORT))
        head.run(
            FARM, "build", manifest(tmp_path, model), f"--address=ray://127.0.0.1:{CLIENT_PORT}", "-o", output
        )
    assert (site / "sitecustomize.py.died").exists()
    assert_right(output, model)


_FAKE_HEAD = "f" * 51 + "00000"
_AUTOSCALING = {
    "cluster_name": "fake",
    "max_workers": 2,
    "idle_timeout_minutes": 0.05,
    "upscaling_speed": 1.0,
    **{name: {} for name in ("auth", "file_mounts")},
    **{name: [] for name in ("cluster_synced_files", "setup_commands", "initialization_commands")},
    **{f"{node}_{step}_commands": [] for node in ("head", "worker") for step in ("setup", "start_ray")},
    "provider": {
        # By its own name it needs a file of defaults, which Ray's wheels lack.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "head_node_id": _FAKE_HEAD,
        "launch_multiple": True,
        "foreground_node_launch": True,  # Or the first autoscaler starts more nodes than `max_workers`.
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {
            "resources": {"CPU": 1, "object_store_memory": _SMALL_STORE},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 2,
        },
    },
}


@pytest.mark.parametrize("autoscaler", ["v1", "v2"])
def test_the_autoscaler_adds_nodes_for_the_backlog_and_takes_them_back(tmp_path, autoscaler):
    """The head has no CPU. Both shards are held until each has a node, and one until the other's node has gone."""
    (tmp_path / "scaling.json").write_text(json.dumps(_AUTOSCALING))
    (tmp_path / "last").mkdir()
    last = Gate(tmp_path / "last", "tanh")
    both = Gate(tmp_path, then=last.path)
    model, output = chain(tmp_path, "model", "Relu", "Tanh"), tmp_path / "out"
    source = manifest(tmp_path, model, compiler=str(both.path))
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "0",
    }
    if autoscaler == "v2":
        ids = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), _FAKE_HEAD)
        variables |= ids | {"RAY_enable_autoscaler_v2": "1"}
    flags = ("--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={tmp_path / 'scaling.json'}")
    with (
        started_head(*flags, **variables) as head,
        RunningBuild(source, output, tmp_path / "cache", "--address", HEAD, env=head.environment) as build,
    ):
        both.holds(2)
        assert head.nodes == 3
        both.open()
        last.holds()
        wait_until(lambda: head.nodes == 2)
        last.open()
        build.ends_with(0)
        assert "left" not in build.said and "lost" not in build.said
        wait_until(lambda: head.nodes == 1)
    assert len(last.arrivals) == 1
    assert_right(output, model)
