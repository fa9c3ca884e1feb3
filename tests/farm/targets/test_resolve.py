import re
import shutil
import subprocess
from pathlib import Path

import pytest

from farm.model.source import Source
from farm.targets import baseline_target, canonical_name, known_targets, resolve_target
from farm_runtime.engines import machine
from farm_runtime.errors import UsageError
from tests.harness.building import MINILM
from workers.iree_backend.compile import targets
from workers.iree_backend.compile.probe import describe_device
from workers.iree_backend.mlir.tools import CPU_DEVICE_FLAGS, stock_compiler

CPU = list(CPU_DEVICE_FLAGS)
NAMES = [name for name, _ in known_targets()]
ONE_OF_EACH = ["host", "x86-64-v3", "neoverse-n1", "cuda-sm_80", "hip-gfx942", "vulkan"]


@pytest.mark.parametrize(
    "name", [name if name in ONE_OF_EACH else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_iree_compiles_for_every_listed_name(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    target = resolve_target(name)
    device = describe_device(target.flags, trial=True)
    assert target.name == name
    assert target.driver == {"local": "local-task"}.get(device.kind, device.kind)
    assert (target.cpu, target.features) == (device.cpu, device.features)
    assert "host" not in " ".join(target.flags)


def test_no_two_names_share_a_spelling():
    assert [canonical_name(name) for name in NAMES] == NAMES


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("sm_80", "cuda-sm_80"),
        ("CUDA:sm_80", "cuda-sm_80"),
        ("gfx942", "hip-gfx942"),
        ("rocm-gfx90a", "hip-gfx90a"),
        ("sm_90", "cuda-sm_90"),
        ("H100", "cuda-sm_90"),
        ("a100", "cuda-sm_80"),
        ("sm100", "cuda-sm_100"),
        ("gfx1030", "hip-gfx1030"),
        ("arm64", "aarch64"),
        ("x86_64", "x86-64"),
        ("x86_64_v3", "x86-64-v3"),
        ("Vulkan:RDNA3", "vulkan-rdna3"),
    ],
)
def test_natural_spellings(spelling, name):
    assert resolve_target(spelling) == resolve_target(name)
    assert resolve_target(name).goes_by(spelling)


@pytest.mark.parametrize("chip", ["sm_90", "sm_100", "gfx1030"])
def test_a_chip_that_iree_has_no_name_for_gets_code_of_its_own(chip, tmp_path):
    product = """func.func @f(%a: tensor<64x64xf16>, %c: tensor<64x64xf32>) -> tensor<64x64xf32> {
      %r = linalg.matmul ins(%a, %a: tensor<64x64xf16>, tensor<64x64xf16>) outs(%c: tensor<64x64xf32>)
        -> tensor<64x64xf32>
      return %r : tensor<64x64xf32>
    }"""
    flags = (*resolve_target(chip).flags, f"--iree-hal-dump-executable-binaries-to={tmp_path}")
    subprocess.run([stock_compiler(), "-", *flags, "-o", "/dev/null"], input=product.encode(), check=True)
    (code,) = tmp_path.iterdir()
    assert (f".target {chip}\n" if chip.startswith("sm") else f"-{chip}").encode() in code.read_bytes()
    if chip.startswith("sm") and shutil.which("ptxas"):
        listed = subprocess.run(["ptxas", "--help"], capture_output=True, text=True).stdout
        assert chip not in listed or not subprocess.call(["ptxas", f"-arch={chip}", code, "-o", "/dev/null"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["h100", "sm_100", "gfx1030"])
def test_minilm_builds_for_those_chips(lab, name):
    dims = {"batch_size": 1, "sequence_length": 16}
    assert lab.build(Source.find(MINILM).path, dims=dims, targets=[name]).variant.fallback_nodes == 0


@pytest.mark.parametrize(
    ("spelling", "advice"),
    [
        ("vulcan", 'did you mean "vulkan"'),
        ("gfx941", "no listed chip's code runs on it"),
        ("sm_52", "no listed chip's code runs on it"),
        ("sm_103", 'choose "cuda-sm_100"'),
        ("cuda-sm_90a", 'choose "cuda-sm_90"'),
        ("bord", 'did you mean "board"'),
        ("cuda", "name the architecture too: cuda-sm_60"),
        ("", "`farm targets` lists them"),
    ],
)
def test_unknown_names(spelling, advice):
    with pytest.raises(UsageError, match=advice):
        resolve_target(spelling, {"board": CPU})


def test_the_baseline_needs_nothing_optional():
    assert baseline_target().cpu in ("x86-64", "generic")
    assert baseline_target().architecture == machine.host_architecture()


def as_host(monkeypatch, model, *, without=(), plus=(), unreported=()):
    features = set(resolve_target(model).features) - set(without) | set(plus)
    monkeypatch.setattr(
        targets, "host_cpu", lambda: targets.HostCpu("x86_64", model, tuple(sorted(features)))
    )
    monkeypatch.setattr(machine, "confirmed_features", lambda: features - set(unreported))
    return resolve_target("host")


def test_hosts_that_differ_in_system_features_share_their_flags(monkeypatch):
    host = as_host(monkeypatch, "znver3", without=["pku", "mwaitx"], plus=["shstk"])
    assert host.flags == resolve_target("znver3").flags


def test_a_host_keeps_the_differences_that_change_the_code(monkeypatch):
    host = as_host(monkeypatch, "haswell", without=["fma"], plus=["gfni", "avxifma"], unreported=["avxifma"])
    assert host.flags[-1] == "--iree-llvmcpu-target-cpu-features=+gfni,-fma"
    assert {"gfni", "fma", "avxifma", "avx2"} & set(host.features) == {"gfni", "avx2"}


def test_a_custom_cpu_is_described_by_the_compiler():
    flags = [
        *CPU,
        "--iree-llvmcpu-target-triple=aarch64-none-linux-android",
        "--iree-llvmcpu-target-cpu=cortex-a53",
        "--iree-llvmcpu-target-cpu-features=+dotprod",
    ]
    target = resolve_target("PHONE", {"phone": flags})
    assert (target.name, target.driver, target.flags) == ("phone", "local-task", tuple(flags))
    assert (target.architecture, target.cpu) == ("aarch64", "cortex-a53")
    assert {"dotprod", "neon"} <= set(target.features)


@pytest.mark.parametrize(
    "flag", ["--iree-llvmcpu-target-cpu=host", "--iree-llvmcpu-target-cpu-features=host"]
)
def test_host_is_resolved_in_a_custom_target(flag):
    target, host = resolve_target("mine", {"mine": [*CPU, flag]}), resolve_target("host")
    assert sorted(target.flags) == sorted(host.flags)
    assert target.features == host.features


def test_a_custom_gpu():
    flags = ("--iree-hal-target-device=cuda", "--iree-cuda-target=a100")
    target = resolve_target("big", {"big": flags})
    assert (target.driver, target.flags, target.is_cpu) == ("cuda", flags, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "exactly one device"),
        (["--flagfile=mine.flags"], "write each flag as"),
        ([*CPU, "--iree-no-such-flag"], "Unknown command line argument"),
        ([*CPU, "--iree-llvmcpu-target-cpu=z80"], "'z80' is not a recognized processor"),
        ([*CPU, "--iree-llvmcpu-target-cpu-features=+warp"], "not a recognized feature"),
        (
            [*CPU, "--iree-llvmcpu-target-cpu=host", "--iree-llvmcpu-target-triple=riscv64"],
            "cannot be combined",
        ),
        (["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_1"], "missing GPU target"),
        (["--iree-hal-target-device=metal"], "not metal-spirv"),
    ],
)
def test_bad_custom_targets_are_refused_before_any_build(flags, cause):
    with pytest.raises(UsageError, match=f'target "mine": .*{cause}'):
        resolve_target("mine", {"mine": flags})


def test_the_docs_list_every_name():
    page = (Path(__file__).parents[3] / "docs/reference/targets.md").read_text()
    assert set(NAMES) <= set(re.findall("`([^`\n]+)`", page))
