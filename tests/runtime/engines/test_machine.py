import platform
import subprocess
import sys

import pytest

from farm.targets import baseline_target, resolve_target
from farm.targets.catalogue import CPUS
from farm_runtime.bundle.target import Target
from farm_runtime.cpus import cpuid
from farm_runtime.cpus.features import without_harmless
from farm_runtime.engines import machine
from tests.harness.emulation import as_x86
from workers.iree_backend.compile.targets import host_cpu

HASWELL = (0x21, 0x7FFAFBFF, 0x7, 0x27AB, 0, 0, 0, 0, 0)
ARROW_LAKE = (0x121, 0x7FFAFBFF, 0x207, 0x239CA7EB, 0x98C007AC, 0xFC1CC430, 0x44C009D7, 0x40430, 0)
GRAVITON2 = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
M1 = "FlagM FHM DotProd SHA3 RDM LSE LRCPC LRCPC2 FCMA JSCVT FRINTTS FP16"


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Makes this a machine with the given answers of CPUID, or with the given /proc/cpuinfo."""

    def pretend(architecture: str, said: str | tuple[int, ...]) -> None:
        (tmp_path / "cpuinfo").write_text(str(said))
        monkeypatch.setattr(machine, "_CPUINFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(cpuid, "words_here", lambda: said)
        monkeypatch.setattr(platform, "machine", lambda: architecture)
        machine._cpuinfo.cache_clear()

    yield pretend
    machine._cpuinfo.cache_clear()


def needing(*features: str) -> Target:
    return Target(name="t", driver="local-task", flags=(), architecture="x86_64", features=features)


def test_own_host_and_baseline_run():
    assert [machine.why_not_runnable(each) for each in (resolve_target("host"), baseline_target())] == [
        None
    ] * 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_the_runtime_and_llvm_agree_on_this_cpu():
    assert set(host_cpu().features) & cpuid.marks().keys() == machine.confirmed_features()


@pytest.mark.parametrize(
    ("cpu", "verdict"),
    [
        ("Haswell", "None"),
        ("Haswell,-bmi2,-movbe", "this CPU lacks bmi2, movbe"),
        ("Haswell,-xsave", "avx, avx2"),
    ],
)
def test_the_cpu_itself_is_asked(cpu, verdict):
    target = resolve_target("x86-64-v3")
    program = f"from farm_runtime.engines.machine import *; print(why_not_runnable({target!r}))"
    ran = subprocess.run([*as_x86(cpu), sys.executable, "-c", program], capture_output=True, text=True)
    assert verdict in ran.stdout, ran.stderr


@pytest.mark.slow
def test_the_features_of_every_listed_target_can_be_confirmed(pretend):
    targets = [resolve_target(name) for names in CPUS.values() for name in names]
    flags = f"{GRAVITON2} bf16 fcma asimdfhm i8mm jscvt sve sve2 svebitperm frint ilrcpc sha3 flagm"
    arm = f"Features : {flags} sme sme2 smef64f64 smei16i64"
    for target in targets:
        pretend(target.architecture, (~0,) * cpuid.WORD_COUNT if target.architecture == "x86_64" else arm)
        assert machine.why_not_runnable(target) is None, target.name


def test_features_that_linux_does_not_list_are_seen(pretend):
    target = resolve_target("arrowlake")
    assert "avxifma" in without_harmless("x86_64", target.features)
    pretend("x86_64", ARROW_LAKE)
    assert machine.why_not_runnable(target) is None


def test_a_mac_is_asked_through_sysctl(pretend, monkeypatch):
    m1, m2 = map(resolve_target, ["apple-m1", "apple-m2"])
    said = [*(f"{name}: 1" for name in M1.split()), "BF16: 0", "I8MM: 0"]
    pretend("arm64", "")
    monkeypatch.setattr(
        machine, "_sysctl", lambda: "".join(f"hw.optional.arm.FEAT_{each}\n" for each in said)
    )
    assert machine.why_not_runnable(m1) is None
    assert machine.why_not_runnable(m2) == "this CPU lacks bf16, i8mm, v8.6a"


def test_missing_x86_features_are_named(pretend):
    v3, v4, haswell, arm = map(resolve_target, ["x86-64-v3", "x86-64-v4", "haswell", "aarch64"])
    pretend("x86_64", HASWELL)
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


def test_a_feature_must_be_on_every_core(pretend):
    target = resolve_target("neoverse-n1")
    pretend("aarch64", f"Features : {GRAVITON2}\n\nFeatures : {GRAVITON2.removesuffix(' asimddp')}\n")
    assert machine.why_not_runnable(target) == "this CPU lacks dotprod"


def test_an_unheard_of_feature_is_refused_and_a_system_one_is_not(pretend):
    pretend("x86_64", HASWELL)
    assert machine.why_not_runnable(needing("avx99", "pku")) == "this CPU lacks avx99"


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
