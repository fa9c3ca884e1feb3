"""The Ray that a build starts for itself, and the ones that it finds."""

import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from farm.dispatch import lean_ray
from farm.dispatch.ray_settings import QUIET
from tests.harness.building import FARM, command
from tests.harness.faults import assert_right, chain, manifest, report_in, unshare
from workers.version import installed

# A way out that leads nowhere, so that Ray has an outward interface to be tempted by.
_FENCE = """
ip link set lo up && ip link add out type veth peer name nowhere && ip address add 192.0.2.2/24 dev out &&
ip link set out up && ip link set nowhere up && ip route add default via 192.0.2.1 && exec "$@"
"""


def fenced(*arguments):
    return [*unshare("--net"), "sh", "-c", _FENCE, "sh", *map(str, arguments)]


def in_the_relay(folder, code):
    """The environment in which the process that talks to Ray runs `code` first."""
    return in_every_process(folder, f"if 'farm.dispatch.ray_relay' in sys.orig_argv:\n    {code}")


def in_every_process(folder, code):
    (folder / "planted").mkdir()
    (folder / "planted/sitecustomize.py").write_text(f"import sys\n{code}\n")
    path = filter(None, [str(folder / "planted"), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(
    "is_patched", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["lean", "stock"]
)
def test_stays_on_loopback_and_leaves_nothing_behind(tmp_path, is_patched):
    other_release = "from farm.dispatch import lean_ray; lean_ray.RELEASE = 'another'"
    environment = os.environ if is_patched else in_the_relay(tmp_path, other_release)
    home, scratch, project = (tmp_path / name for name in ("home", "scratch", "project"))
    for folder in (home, scratch, project / "workers", project / "passes"):
        folder.mkdir(parents=True)
    for own in ("workers", "passes"):
        (project / own / "__init__.py").write_text("raise SystemExit('the user\\'s package was imported')")
    model, trace = chain(project, "model", "Relu"), tmp_path / "trace"
    strace = ("strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmmsg", "-o", trace)

    # strace ends only when every process that the build started has.
    done = subprocess.run(
        fenced(*strace, FARM, "build", manifest(project, model), "-o", "out", "--cache", "cache"),
        cwd=project,
        env={**environment, "HOME": str(home), "TMPDIR": str(scratch), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=240,
    )

    assert done.returncode == 0, done.stderr
    assert_right(project / "out", model)
    calls = trace.read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    (folder,) = set(re.findall(r'sun_path="(/tmp/farm-\w+)/', calls))
    assert not Path(folder).exists()
    assert [*home.iterdir(), *scratch.iterdir()] == []
    assert (f"{folder}/nursery" in calls) == (is_patched and installed("ray").startswith(lean_ray.RELEASE))


def test_needs_neither_tmp_nor_a_home_and_has_one_slot_on_one_core(tmp_path):
    scratch = tmp_path / ("too long for a socket, " * 5)
    scratch.mkdir()
    model, output = chain(tmp_path, "model", "Relu"), tmp_path / "out"
    # The test's own folder stays writable, wherever it is.
    read_only_tmp = (
        'mount --bind "$0" "$0" && mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp && exec "$@"'
    )
    one_core = ("taskset", "-c", min(os.sched_getaffinity(0)))
    build = (FARM, "build", manifest(tmp_path, model), "-o", output, "--cache", tmp_path / "cache")
    done = subprocess.run(
        [*unshare("--mount"), "sh", "-c", read_only_tmp, tmp_path, *fenced(*one_core, *build)],
        env={**os.environ, "TMPDIR": str(scratch), "HOME": "/proc/no/home", "XDG_CACHE_HOME": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert report_in(output).core_usage.slots == 1
    assert_right(output, model)
    assert not any(scratch.iterdir())


def test_a_broken_install_is_an_error_not_a_hang(tmp_path):
    places = ("-o", tmp_path / "out", "--cache", tmp_path / "cache")
    broken = in_every_process(tmp_path, "sys.modules['workers.tasks.shard_task'] = None")
    done = command("build", manifest(tmp_path, chain(tmp_path, "model", "Relu")), *places, env=broken)
    assert done.returncode == 1 and "workers.tasks.shard_task" in done.stderr


@pytest.mark.parametrize("other", ["Ray", pytest.param("Python", marks=pytest.mark.slow)])
def test_a_cluster_of_another_release_is_refused_with_both_releases(lab, other):
    source, address = manifest(lab.folder, chain(lab.folder, "model", "Relu")), lab.address
    real = installed("ray"), platform.python_version()
    mocked = ("2.0.1", real[1]) if other == "Ray" else (real[0], f"{real[1]}0")
    older = f"import os; os.environ.update({QUIET}); import ray; "
    older += f"ray._private.utils.compute_version_info = lambda: {mocked}"
    done = lab.command(source, env=in_the_relay(lab.folder, older))
    assert done.returncode == 1 and f"cannot use Ray at {address}" in done.stderr
    both = "Ray: {} Python: {} .* Ray: {} Python: {}. Run the build with".format(*real, *mocked)
    assert re.search(both, done.stderr)


_PROGRAM_WITH_ITS_OWN_RAY = """
import os, sys
import farm, ray

ray.init(address="local", include_dashboard=False, num_cpus=3, object_store_memory=80_000_000, _temp_dir=sys.argv[2])
before, notices = dict(os.environ), []
report = farm.build(sys.argv[1], output="out", cache="cache", listener=notices.append)
assert dict(os.environ) == before
assert any(ray.get_runtime_context().gcs_address in str(notice) for notice in notices), notices
assert ray.get(ray.remote(lambda: "still here").remote()) == "still here"
"""


def test_uses_the_ray_of_the_calling_program_and_leaves_it_running(tmp_path):
    model = chain(tmp_path, "model", "Relu")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= QUIET | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": str(tmp_path)}
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        done = subprocess.run(
            fenced(sys.executable, "-c", _PROGRAM_WITH_ITS_OWN_RAY, manifest(tmp_path, model), short),
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert done.returncode == 0, done.stderr
    assert report_in(tmp_path / "out").core_usage.slots == 3
    assert_right(tmp_path / "out", model)


def test_starts_no_ray_when_every_shard_is_cached(lab):
    first, second = chain(lab.folder, "first", "Relu"), chain(lab.folder, "second", "Relu", "Relu")
    assert lab.command(manifest(lab.folder, first)).returncode == 0
    done = command("build", manifest(lab.folder, second), "-o", lab.output, "--cache", lab.cache)
    assert "Ray" not in done.stderr
    assert report_in(lab.output).core_usage.slots == 0
    assert_right(lab.output, second)


@pytest.mark.parametrize(
    ("address", "cause"), [("127.0.0.1:{port}", "Connection refused"), ("127.0.0.1", "HOST:PORT")]
)
def test_a_bad_address_is_a_clear_error(tmp_path, address, cause):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.format(port=deaf.getsockname()[1])
        places = ("-o", tmp_path / "out", "--cache", tmp_path / "cache", "--address", address)
        done = command("build", manifest(tmp_path, chain(tmp_path, "model", "Relu")), *places)
    said = done.stdout + done.stderr
    assert done.returncode == 1
    assert f"cannot use Ray at {address}" in said and cause in said and "Traceback" not in said


def test_a_ray_that_got_ready_for_a_bad_manifest_leaves_nothing_behind(tmp_path):
    scratch, source = tmp_path / "scratch", tmp_path / "jobs.yaml"
    scratch.mkdir()
    source.write_text("jobs: 3")
    environment = in_the_relay(tmp_path, f"import os; os.mkdir(f'{tmp_path}/relay-{{os.getpid()}}')")
    places = ("-o", tmp_path / "out", "--cache", tmp_path / "cache")
    done = command("build", source, *places, env={**environment, "TMPDIR": str(scratch)})
    assert done.returncode == 2 and "Ray" not in done.stderr
    (relay,) = tmp_path.glob("relay-*")
    assert not Path("/proc", relay.name.removeprefix("relay-")).exists()
    assert not any(scratch.iterdir())
