"""A container often runs under a uid that has no name and no home."""

import os
import subprocess

from tests.harness.building import FARM
from tests.harness.faults import assert_right, chain, unshare


def test_a_user_with_no_home_builds_with_a_cache_and_is_told_to_name_one(tmp_path):
    model = chain(tmp_path, "model", "Tanh")
    unset = ("HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "FARM_CACHE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    nameless = unshare("--map-user=54321", "--map-group=54321")

    def build(*flags):
        command = [*nameless, FARM, "build", model, *flags]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    refused = build()
    assert refused.returncode == 2 and "no home folder; name a cache with --cache" in refused.stderr
    built = build("--cache", "cache", "--set", "min_cluster_size=1")
    assert built.returncode == 0, built.stderr
    assert_right(tmp_path / "build", model)
    assert not (tmp_path / "~").exists()
