"""The memory that a task may take, and what is said when it takes more."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness.building import Lab
from workers.host import memory
from workers.host.isolation import Sandbox
from workers.messages.requests import Limits

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)

    def has(files, total=64, available=64):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        sizes = SimpleNamespace(total=total * GIB, available=available * GIB)
        monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: sizes)

    return has


@pytest.mark.parametrize(
    ("files", "cap"),
    [
        ({}, 12),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max"}, 12),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": 16 * GIB}, 3),
        ({"proc/self/cgroup": "4:memory:/a", "sys/fs/cgroup/memory/memory.limit_in_bytes": 32 * GIB}, 6),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 2 * GIB}, 1),
    ],
)
def test_the_cap_is_a_slots_share_of_the_machine_or_of_its_cgroup(machine, files, cap):
    machine(files)
    assert memory.default_cap(1 / 4) == cap * GIB


def test_the_cap_leaves_other_programs_what_they_hold(machine):
    machine({}, available=8)
    assert memory.default_cap(1) == 6 * GIB


@pytest.mark.parametrize(("kills", "trouble"), [(3, "interrupted"), (4, "out_of_memory")])
def test_a_kill_by_the_kernel_is_told_from_any_other(machine, kills, trouble):
    machine({"proc/vmstat": "pgfault 9\noom_kill 3"})

    def killed():
        machine({"proc/vmstat": f"pgfault 9\noom_kill {kills}"})
        os.kill(os.getpid(), signal.SIGKILL)

    assert Sandbox(Limits()).call(killed).trouble == trouble


def test_a_child_is_the_first_that_the_kernel_ends():
    assert int(Sandbox(Limits()).call(Path("/proc/self/oom_score_adj").read_bytes).value) == 1000


def test_python_in_the_worker_itself_is_stopped_at_the_cap():
    held = []
    with pytest.raises(MemoryError, match="shard_memory_limit"), memory.within_memory(20 << 20):
        while len(held) < 2000:
            held.append(bytes([sum(range(20_000)) % 256]) * 100_000)


def test_a_build_with_no_limit_stops_a_greedy_compiler(tmp_path):
    greedy = tmp_path / "greedy"
    greedy.write_text("#!/bin/sh\n(head -c 600M /dev/zero; sleep 20) | tail -n 1\n")
    greedy.chmod(0o755)
    lab = Lab(tmp_path, prelude="import workers.host.memory as m; m.memory_for_tasks = lambda: 400 << 20")
    built = lab.build("g (float[4] x) => (float[4] y) { y = Tanh(x) }", compiler=str(greedy), max_retries=0)
    assert "ran out of memory" in built.variant.fallbacks[0].reason
