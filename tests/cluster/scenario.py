"""What a user does with cluster.yaml, and what must come of it. `python -m tests.cluster` starts this."""

import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import yaml

import farm
from benchmarks.decoder import write_decoder
from farm.dispatch.ray_settings import QUIET
from tests.cluster.hosts import ADDRESSES, WHEELHOUSE, Host, make_bridge, make_key, overheard, start_host
from tests.harness.faults import report_in, wait_until

WIDTHS = {"small": 64, "medium": 128, "large": 192}
FINE_TUNES = [f"tuned-{number}" for number in range(6)]
TOKENS = np.random.default_rng(0).integers(256, 1024, (1, 8))
_STEP_SECONDS = 900
_UNTIL_ALL_HAVE_JOINED = f"""python -c 'import ray, time; ray.init("auto")
while sum(node["Alive"] for node in ray.nodes()) < {len(ADDRESSES)}: time.sleep(0.2)'"""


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
        # So that all work must cross the network, however slowly the workers start.
        config["head_start_ray_commands"][-1] += " --num-cpus=0"
        (self.checkout / "cluster.yaml").write_text(yaml.safe_dump(config))

    def write_batches(self):
        """Three decoders, and fine-tunes of the first, all with a sample and a gate."""
        for seed, (name, width) in enumerate((WIDTHS | dict.fromkeys(FINE_TUNES, WIDTHS["small"])).items()):
            write_decoder(self.model(name), 3, width=width, seed=seed)
        np.savez(self.checkout / "models/sample.npz", input_ids=TOKENS)
        defaults = {
            "dims": {"batch_size": 1, "sequence_length": TOKENS.size},
            "inputs": "../models/sample.npz",
            "expect": {"max_relative_error": 1e-4},
        }
        for batch, names in (("batch", WIDTHS), ("fine-tunes", FINE_TUNES)):
            jobs = [{"name": name, "model": f"../models/{name}.onnx"} for name in names]
            (self.checkout / f"jobs/{batch}.yaml").write_text(
                yaml.safe_dump({"defaults": defaults, "jobs": jobs})
            )

    def secrets(self, name):
        """Pieces of the sample, and of each matrix of the model."""
        matrices = [
            each.raw_data for each in onnx.load(self.model(name)).graph.initializer if len(each.dims) == 2
        ]
        return [TOKENS.tobytes()[:32], *(data[100:116] for data in matrices if len(data) > 1000)]

    def build(self, batch, *flags):
        """Builds on the Ray cluster, fetches the bundles and verifies them. Gives the report."""
        said = self.ray("submit", "jobs/submit.py", "--", f"jobs/{batch}.yaml", *flags)
        shown = ("building on", "from the cache", "warning", "the limit,")
        print(*(line for line in said.splitlines() if any(words in line for words in shown)), sep="\n")
        self.ray("rsync-down", "~/build/", "build/")
        report = report_in(self.checkout / "build")
        for job in report.jobs:
            (variant,) = job.variants
            assert variant.fallback_nodes == 0 and [gate.passed for gate in variant.gates] == [True]
            assert f'"host" means {variant.cpu}' in said
            assert farm.verify(self.checkout / "build" / job.name, model=self.model(job.name)).ok
        print(
            "the fetched bundles agree with onnxruntime; tasks:",
            {h.host: h.tasks for h in report.core_usage.hosts},
        )
        return report, said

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


def crash_in_mid_job(hosts, crashed):
    crashed.append(wait_until(lambda: next(filter(Host.copies, hosts), None), _STEP_SECONDS))
    crashed[0].crash()


def main(project, folder, wheelhouse):
    assert os.getpid() == 1, "this must have a PID namespace of its own: run `python -m tests.cluster`"
    launcher = Launcher(project, folder / "launcher")
    launcher.write_batches()
    make_bridge()
    public_key = launcher.key.with_suffix(".pub").read_text()
    hosts = [
        start_host(name, folder / name, launcher.user, public_key, wheelhouse, project) for name in ADDRESSES
    ]

    launcher.ray("up", "--yes")
    launcher.ray("rsync-up", "models/", "~/models/")
    print("waiting for the head to set up the workers", flush=True)
    wait_until(lambda: all(host.runs("raylet") for host in hosts) or time.sleep(1), _STEP_SECONDS)
    launcher.ray("exec", _UNTIL_ALL_HAVE_JOINED)
    workers = hosts[1:]

    with overheard(workers) as packets:
        report, _ = launcher.build("batch")
    assert [job.name for job in report.jobs] == list(WIDTHS)
    assert report.compiles and {job.variants[0].accuracy.host for job in report.jobs} == {"head"}
    assert report.jobs[0].variants[0].shards[0].digest.encode() in packets
    assert not [secret for name in WIDTHS for secret in launcher.secrets(name) if secret in packets]
    print(f"no weight and no sample is in the {len(packets):,} bytes that the workers sent and got")

    crashed = []
    threading.Thread(target=crash_in_mid_job, args=(workers, crashed), daemon=True).start()
    with overheard(workers) as packets:
        report, said = launcher.build("fine-tunes", "--set", "share_weights=true")
    (survivor,) = (host for host in workers if host is not crashed[0])
    assert [job.name for job in report.jobs] == FINE_TUNES and not report.compiles
    assert f"lost its worker on {crashed[0].name}" in " ".join(said.split())
    assert survivor.name in {job.variants[0].accuracy.host for job in report.jobs}
    assert not any(job.driver_tasks for job in report.jobs)
    # The same search finds them now, but for one that a packet's end may cut.
    assert sum(secret not in packets for secret in launcher.secrets(FINE_TUNES[0])) <= 2
    assert not survivor.copies() and not any((host.folder / "home/models").exists() for host in workers)
    print(f"{crashed[0].name} died in mid-job, and nothing was lost")

    stranger = "RAY_AUTH_TOKEN=wrong python submit.py jobs/batch.yaml --job small --cache empty -o refused"
    said = launcher.ray("exec", stranger, status=1)
    assert "cannot use Ray" in said and "token" in said, said

    launcher.ray("down", "--yes")
    wait_until(lambda: not any(host.runs("raylet") for host in hosts))
    print("the cluster test passed")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
