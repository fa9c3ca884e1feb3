"""An exported module under the stock runtime, on CPUs that have its instructions and on those that lack some."""

import subprocess

import numpy as np
import pytest

import farm
from farm.compiling.keys import link_key
from farm.targets import resolve_target
from farm_runtime.bundle.calls import IN_PLACE
from tests.harness.emulation import arm_run_module, x86_run_module
from tests.harness.stock import assert_stock_agrees
from workers.iree_backend.link.program.linker import link_text
from workers.iree_backend.mlir.tools import CPU_DEVICE_FLAGS, serialise

ARM = [
    *CPU_DEVICE_FLAGS,
    "--iree-llvmcpu-target-triple=aarch64-linux-gnu",
    "--iree-llvmcpu-target-cpu=generic",
]
OWN = {
    name: [*ARM, f"--iree-llvmcpu-target-cpu-features=+{name}"] for name in ("complxnum", "sha3", "fptoint")
}


def lacking(tool, target, folder, device="local-task"):
    """The feature that a module with no pieces asks for in vain."""
    (folder / "empty.vmfb").write_bytes(serialise(link_text({}, [], target=resolve_target(target, OWN))))
    flags = [f"--device={device}", f"--module={folder / 'empty.vmfb'}", f"--function={IN_PLACE}"]
    ran = subprocess.run([*tool, *flags], capture_output=True, text=True, timeout=120)
    assert ran.returncode >= 0, "it died of a signal"
    return ran.stderr.split("this CPU lacks ")[1].partition(",")[0] if ran.returncode else None


def test_an_export_that_packs_its_weights_returns_an_error_on_an_older_cpu(shop, tmp_path):
    tool = x86_run_module("Nehalem")
    model = shop.save(
        "g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", {"w": np.eye(64, dtype="f")}
    )
    farm.export(shop.build(model, targets="x86-64-v3").bundle, tmp_path)
    feeds = {"x": np.arange(128, dtype="f").reshape(2, 64)}
    with pytest.raises(AssertionError, match="INCOMPATIBLE; this CPU lacks avx,"):
        assert_stock_agrees(tmp_path, model, feeds, tool=tool)
    assert_stock_agrees(tmp_path, model, feeds, tool=x86_run_module("Haswell"))


@pytest.mark.parametrize(
    ("target", "cpu", "feature"),
    [
        ("x86-64", "qemu64", None),
        ("x86-64-v2", "core2duo", "crc32"),
        ("x86-64-v3", "Haswell,-bmi2", "bmi2"),
        ("x86-64-v3", "Haswell,-xsave", "avx"),
        ("x86-64-v4", "Haswell", "avx512bw"),
        ("alderlake", "EPYC-Milan", "avxvnni"),
    ],
)
def test_x86_features(tmp_path, target, cpu, feature):
    assert lacking(x86_run_module(cpu), target, tmp_path, "local-sync") == feature


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cpu", "feature"),
    [
        ("aarch64", "cortex-a53", None),
        ("cortex-a76", "cortex-a53", "dotprod"),
        ("neoverse-n1", "cortex-a76", None),
        ("neoverse-v1", "neoverse-n1", "bf16"),
        ("neoverse-v2", "max,sve=off", "sve"),
        ("neoverse-v2", "max", None),
        ("apple-m4", "max", None),
        ("complxnum", "neoverse-n1", "complxnum"),
        ("complxnum", "a64fx", None),
        ("sha3", "a64fx", "sha3"),
        ("fptoint", "a64fx", "fptoint"),
    ],
)
def test_arm_features(tmp_path, target, cpu, feature):
    assert lacking(arm_run_module(cpu), target, tmp_path) == feature


def test_the_features_are_in_the_key_of_a_link():
    keys = [link_key("", {}, resolve_target(name)) for name in ("haswell", "alderlake", "raptorlake")]
    assert keys[0] != keys[1] == keys[2]
