"""What can be told of the cluster's set-up without starting one."""

import subprocess
import sys
from pathlib import Path

import yaml

PROJECT = Path(__file__).parents[2]


def test_the_key_that_goes_to_the_head_is_the_farms_own_and_the_docs_make_it():
    key = yaml.safe_load((PROJECT / "cluster.yaml").read_text())["auth"]["ssh_private_key"]
    assert not Path(key).name.startswith("id_")
    assert f"ssh-keygen -t ed25519 -N '' -f {key}\n" in (PROJECT / "docs/guide/ray-cluster.md").read_text()


def test_a_cluster_test_that_cannot_run_fails():
    program = "import os, runpy; os.geteuid = lambda: 1000; runpy.run_module('tests.cluster')"
    ran = subprocess.run([sys.executable, "-c", program], cwd=PROJECT, capture_output=True, text=True)
    assert (ran.returncode, "needs root" in ran.stderr) == (1, True)
