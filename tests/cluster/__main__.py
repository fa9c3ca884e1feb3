"""Runs `ray up` and `ray submit` on the project's cluster.yaml, with a head and two workers made of namespaces.

    python -m tests.cluster [--wheelhouse DIR] [--keep DIR]

It needs root, and the Debian packages openssh-server, openssh-client, rsync and iproute2.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from tests.cluster.hosts import SSHD

PROJECT = Path(__file__).parents[2]
_PACKAGES = {SSHD: "openssh-server", "ssh": "openssh-client", "rsync": "rsync", "ip": "iproute2"}
# `ray up` and `ray down` end every Ray process that they can see, so nothing runs outside these.
_NAMESPACES = ["unshare", "--net", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]


def why_not_allowed():
    if os.geteuid():
        return "its hosts run sshd, which needs root"
    probe = 'unshare --uts --ipc true && mount -t tmpfs none /mnt && if command -v ip; then "$@"; fi'
    links = [
        "sh",
        "-c",
        "ip link add name bridge0 type bridge && ip link add name veth0 type veth peer name veth1",
    ]
    done = subprocess.run([*_NAMESPACES, "sh", "-c", probe, "sh", *links], capture_output=True, text=True)
    return f"namespaces are not allowed here ({done.stderr.strip()})" if done.returncode else None


def fill_wheelhouse(folder):
    """The hosts have no route out. They get the releases that this environment has."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    pins = [f"{name}=={metadata.version(name)}" for name in ("iree-base-compiler", "onnxruntime", "ray")]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "-w", folder, *wanted, *pins], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wheelhouse", type=Path, help="keep the downloaded packages here")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the hosts' files and logs")
    arguments = parser.parse_args()
    if reason := why_not_allowed():
        return f"the cluster test cannot run, because {reason}"
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program)]:
        return f"the cluster test needs more programs: apt-get install {' '.join(missing)}"
    with tempfile.TemporaryDirectory(prefix="farm-cluster-") as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        wheelhouse = (arguments.wheelhouse or folder / "wheelhouse").absolute()
        fill_wheelhouse(wheelhouse)
        scenario = [sys.executable, "-m", "tests.cluster.scenario", PROJECT, folder, wheelhouse]
        return subprocess.run([*_NAMESPACES, *scenario], cwd=PROJECT).returncode


sys.exit(main())
