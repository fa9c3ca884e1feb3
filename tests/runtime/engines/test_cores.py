"""The default number of threads, on made-up machines."""

import os

import pytest

from farm_runtime.engines import cores

V1, V2 = "sys/fs/cgroup/cpu,cpuacct", "sys/fs/cgroup"
GROUPS = "proc/self/cgroup"


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({}, 8),
        ({GROUPS: "0::/", f"{V2}/cpu.max": "max 100000"}, 8),
        ({GROUPS: "0::/", f"{V2}/cpu.max": "250000 100000"}, 2),
        ({GROUPS: "0::/", f"{V2}/cpu.max": "20000 100000"}, 1),
        ({GROUPS: "0::/", f"{V2}/cpu.max": "6400000 100000"}, 8),
        ({GROUPS: "0::/a/b", f"{V2}/a/cpu.max": "300000 100000", f"{V2}/a/b/cpu.max": "500000 100000"}, 3),
        ({GROUPS: "0::/a", f"{V2}/other/cpu.max": "100000 100000"}, 8),
        (
            {
                GROUPS: "2:cpu,cpuacct:/docker/1",
                f"{V1}/cpu.cfs_quota_us": "4000",
                f"{V1}/cpu.cfs_period_us": "1000",
            },
            4,
        ),
        ({GROUPS: "2:cpu,cpuacct:/", f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "1000"}, 8),
    ],
)
def test_affinity_and_quotas_both_limit_the_cores(tmp_path, monkeypatch, files, usable):
    pretend(tmp_path, monkeypatch, files)
    assert cores.usable_cores() == cores.default_threads() == usable


def test_the_default_is_one_thread_for_each_physical_core(tmp_path, monkeypatch):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    pretend(tmp_path, monkeypatch, {siblings.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)})
    assert (cores.usable_cores(), cores.default_threads()) == (8, 4)


def pretend(root, monkeypatch, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_ROOT", root)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
