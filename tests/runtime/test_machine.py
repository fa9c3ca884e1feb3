import platform
import subprocess
from pathlib import Path

import pytest

from farm.targets import baseline_target, resolve_target
from farm_runtime.bundle.target import Target
from farm_runtime.engines import machine
from farm_runtime.engines.cpu_features import kernel_names
from workers.iree_backend.targets import host_cpu

HASWELL = "sse2 pni ssse3 sse4_1 sse4_2 popcnt cx16 lahf_lm avx avx2 fma f16c bmi1 bmi2 abm movbe pclmulqdq"
GRAVITON2 = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Makes this a machine with the given /proc/cpuinfo, and with no compiler."""

    def pretend(architecture: str, cpuinfo: str) -> None:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
        monkeypatch.setattr(machine, "_CPUINFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(platform, "machine", lambda: architecture)
        monkeypatch.setattr(machine, "_features_by_compiler", frozenset)
        machine._cpuinfo.cache_clear()

    yield pretend
    machine._cpuinfo.cache_clear()


def needing(*features: str) -> Target:
    return Target(name="t", driver="local-task", flags=(), architecture="x86_64", features=features)


def test_own_host_and_baseline_run_without_the_compiler(monkeypatch):
    targets = [resolve_target("host"), baseline_target()]
    monkeypatch.setattr(machine, "_features_by_compiler", frozenset)
    assert [machine.why_not_runnable(target) for target in targets] == [None, None]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_kernel_and_llvm_agree_on_this_cpu():
    cpu = host_cpu()
    assert cpu.architecture == machine.host_architecture()
    assert set(cpu.features) & kernel_names(cpu.architecture).keys() <= machine.confirmed_features()
    assert machine._features_by_compiler() == set(cpu.features)


def test_missing_x86_features_are_named(pretend):
    v3, v4, haswell, arm = map(resolve_target, ["x86-64-v3", "x86-64-v4", "haswell", "aarch64"])
    pretend("x86_64", f"flags\t: {HASWELL}\n")
    assert machine.why_not_runnable(v3) is None
    assert machine.why_not_runnable(haswell) is None
    assert machine.why_not_runnable(v4) == "this CPU lacks avx512bw, avx512cd, avx512dq, avx512f, avx512vl"
    assert machine.why_not_runnable(arm) == "it is compiled for aarch64, and this machine is x86_64"


def test_missing_arm_features_are_named(pretend):
    generic, n1, v1 = map(resolve_target, ["aarch64", "neoverse-n1", "neoverse-v1"])
    pretend("arm64", f"Features\t: {GRAVITON2}\n")
    assert machine.why_not_runnable(generic) is None
    assert machine.why_not_runnable(n1) is None
    assert {"sve", "i8mm", "bf16"} <= set(machine.why_not_runnable(v1).replace(",", "").split())


@pytest.mark.parametrize("feature", ["bmi2", "lzcnt", "movbe", "popcnt", "f16c"])
def test_scalar_features_count_too(pretend, feature):
    flags = set(HASWELL.split()) - {kernel_names("x86_64")[feature]}
    pretend("x86_64", f"flags : {' '.join(flags)}\n")
    assert machine.why_not_runnable(needing("avx2", feature)) == f"this CPU lacks {feature}"


def test_a_feature_must_be_on_every_core(pretend):
    pretend("x86_64", f"flags : {HASWELL} avx512f\n\nflags : {HASWELL}\n")
    assert machine.why_not_runnable(needing("avx512f")) == "this CPU lacks avx512f"


def test_an_unheard_of_feature_is_refused_and_a_system_one_is_not(pretend):
    pretend("x86_64", f"flags : {HASWELL}\n")
    assert machine.why_not_runnable(needing("avx99", "pku")) == "this CPU lacks avx99"


def test_the_compiler_vouches_only_for_what_the_kernel_has_no_name_for(pretend, monkeypatch):
    pretend("x86_64", f"flags : {HASWELL}\n")
    monkeypatch.setattr(machine, "_features_by_compiler", lambda: {"avxifma", "avx512f"})
    assert machine.why_not_runnable(needing("avxifma", "avx512f")) == "this CPU lacks avx512f"


def test_a_gpu_target_is_left_to_its_driver():
    assert machine.why_not_runnable(resolve_target("cuda-sm_80")) is None


def test_the_compiler_is_asked_once_for_each_machine_and_again_after_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runs, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *args, **more: runs.append(args) or run(*args, **more))
    first = host_cpu()
    assert (host_cpu(), len(runs)) == (first, 1)

    (memo,) = tmp_path.rglob("*.json")
    memo.write_bytes(memo.read_bytes()[:50])
    assert (host_cpu(), len(runs)) == (first, 2)

    monkeypatch.setattr(machine, "machine_identity", lambda: "another machine with this home folder")
    host_cpu()
    assert len(runs) == 3


def test_an_unwritable_home_only_costs_time(tmp_path, monkeypatch):
    expected = host_cpu()
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert host_cpu() == expected
