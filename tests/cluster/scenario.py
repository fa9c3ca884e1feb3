"""What a user does with cluster.yaml, and what must come of it. `python -m tests.cluster` starts this."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml

import farm
from farm.dispatch.ray_settings import QUIET
from tests.cluster.hosts import ADDRESSES, WHEELHOUSE, make_bridge, make_key, start_host
from tests.harness.faults import report_in, wait_until

WIDTHS = {"small": 64, "medium": 128, "large": 192}
_STEP_SECONDS = 900


class Launcher:
    """The user's own machine, with a copy of the project."""

    def __init__(self, project, folder):
        self.user = f"builder{secrets.token_hex(3)}"  # Ray shares ssh connections by user and address.
        self.home, self.checkout = folder, folder / "checkout"
        self.key = self.home / ".ssh/compile-farm"
        self.key.parent.mkdir(parents=True)
        self.checkout.mkdir()
        make_key(self.key)
        # ssh finds ~ here, and must not read the real user's keys or settings.
        (folder / "passwd").write_text(f"root:*:0:0::{self.home}:/bin/sh\n")
        subprocess.run(["mount", "--bind", folder / "passwd", "/etc/passwd"], check=True)
        config = yaml.safe_load((project / "cluster.yaml").read_text())
        for source in config["file_mounts"].values():
            copy = shutil.copytree if (project / source).is_dir() else shutil.copy
            copy(project / source, self.checkout / source)

        head, *workers = ADDRESSES.values()
        config["provider"] |= {"head_ip": head, "worker_ips": workers}
        config["auth"]["ssh_user"] = self.user
        offline = f"pip install --no-index --no-compile --find-links {WHEELHOUSE}"
        config["setup_commands"] = [step.replace("pip install", offline) for step in config["setup_commands"]]
        (self.checkout / "cluster.yaml").write_text(yaml.safe_dump(config))

    def write_batch(self):
        (self.checkout / "models").mkdir()
        for name, width in WIDTHS.items():
            size = ("--layers", "3", "--width", str(width))
            subprocess.run([sys.executable, "-m", "benchmarks.decoder", self.model(name), *size], check=True)
        jobs = [{"name": name, "model": f"../models/{name}.onnx"} for name in WIDTHS]
        batch = {"defaults": {"dims": {"batch_size": 1, "sequence_length": 8}}, "jobs": jobs}
        (self.checkout / "jobs/batch.yaml").write_text(yaml.safe_dump(batch))

    def model(self, name):
        return self.checkout / "models" / f"{name}.onnx"

    def ray(self, verb, *arguments, status=0):
        print("$ ray", verb, "cluster.yaml", *arguments, flush=True)
        start = time.monotonic()
        done = subprocess.run(
            [Path(sys.executable).with_name("ray"), verb, "cluster.yaml", *arguments],
            cwd=self.checkout,
            env={**QUIET, "PATH": os.environ["PATH"], "HOME": self.home, "TMPDIR": self.home},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_STEP_SECONDS,
        )
        assert done.returncode == status, done.stdout
        print(f"  {time.monotonic() - start:.0f} s", flush=True)
        return done.stdout


def main(project, folder, wheelhouse):
    assert os.getpid() == 1, "this must have a PID namespace of its own: run `python -m tests.cluster`"
    launcher = Launcher(project, folder / "launcher")
    launcher.write_batch()
    make_bridge()
    public_key = launcher.key.with_suffix(".pub").read_text()
    hosts = [
        start_host(name, folder / name, launcher.user, public_key, wheelhouse, project) for name in ADDRESSES
    ]

    launcher.ray("up", "--yes")
    launcher.ray("rsync-up", "models/", "~/models/")
    print("waiting for the head to set up the workers", flush=True)
    wait_until(lambda: all(host.runs("raylet") for host in hosts) or time.sleep(1), _STEP_SECONDS)
    said = launcher.ray("submit", "jobs/submit.py", "--", "jobs/batch.yaml")
    print(
        *(line for line in said.splitlines() if "building on" in line or "from the cache" in line), sep="\n"
    )
    launcher.ray("rsync-down", "~/build/", "build/")

    report = report_in(launcher.checkout / "build")
    assert [job.name for job in report.jobs] == list(WIDTHS)
    for job in report.jobs:
        (variant,) = job.variants
        assert variant.fallback_nodes == 0
        assert f'"host" means {variant.cpu}' in said
        assert farm.verify(launcher.checkout / "build" / job.name, model=launcher.model(job.name)).ok
        print(f"{job.name}: the fetched bundle agrees with onnxruntime")
    tasks = {usage.host: usage.tasks for usage in report.core_usage.hosts}
    print("tasks by host:", tasks)
    assert {record.host for record in report.core_usage.records} == set(ADDRESSES)
    assert not any((worker.folder / "home/models").exists() for worker in hosts[1:])

    stranger = "RAY_AUTH_TOKEN=wrong python submit.py jobs/batch.yaml --job small --cache empty -o refused"
    said = launcher.ray("exec", stranger, status=1)
    assert "cannot use Ray" in said and "token" in said, said

    launcher.ray("down", "--yes")
    wait_until(lambda: not any(host.runs("raylet") for host in hosts))
    print("the cluster test passed")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
