"""Code for other devices, run on stand-ins: aarch64 under qemu-user, and Vulkan on Mesa's software driver."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import farm
from farm.model.source import Source
from tests.harness.building import MINILM, command
from tests.harness.emulation import NO_GPU, arm_run_module, software_vulkan
from tests.harness.stock import assert_stock_agrees

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).parents[3] / "jobs/release.yaml"


@pytest.fixture(scope="module")
def release(shop, ray_address):
    report = farm.build(
        RELEASE, output=shop.folder / "release", cache=shop.folder / "cache", address=ray_address
    )
    assert report.ok, report.jobs[0].error
    assert [variant.fallback_nodes for variant in report.jobs[0].variants] == [0] * 12
    return shop.folder / "release/minilm"


@pytest.fixture(scope="module")
def minilm():
    return Source.find(MINILM).path


@pytest.fixture
def sentence():
    ids = np.random.default_rng(0).integers(0, 30522, (1, 32))
    return {"input_ids": ids, "attention_mask": (np.arange(32) < 27)[None] * 1, "token_type_ids": ids % 2}


@pytest.fixture
def arm_tool():
    return arm_run_module("cortex-a53")


@pytest.fixture
def mesa(monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", software_vulkan()["VK_DRIVER_FILES"])


def test_twelve_variants_are_hardly_larger_than_the_model(release, minilm):
    assert sum(path.stat().st_size for path in release.iterdir()) < 1.3 * minilm.stat().st_size


def test_the_host_variants_agree_with_the_model_on_the_hub(release):
    assert farm.verify(release, target="host").ok


def test_minilm_under_the_stock_runtime(release, minilm, sentence, tmp_path):
    farm.export(release, tmp_path, target="host", dims={"sequence_length": 32})
    assert_stock_agrees(tmp_path, minilm, sentence)


def test_minilm_for_aarch64(release, minilm, sentence, arm_tool, tmp_path):
    farm.export(release, tmp_path, target="aarch64", dims={"sequence_length": 32})
    assert_stock_agrees(tmp_path, minilm, sentence, tool=arm_tool)


def test_minilm_for_vulkan(release, minilm, sentence, mesa, tmp_path):
    farm.export(release, tmp_path, target="vulkan", dims={"sequence_length": 32})
    assert_stock_agrees(tmp_path, minilm, sentence)
    verified = command("verify", release, "--target=vulkan")
    assert verified.returncode == 0, verified.stdout + verified.stderr


@pytest.mark.parametrize("target", ["vulkan", "vulkan-baseline"])
def test_vulkan_keeps_all_64_bits_of_an_integer(shop, mesa, tmp_path, target):
    built = shop.build("g (int64[3] a, int64[3] b) => (int64[3] y) { y = Add(a, b) }", targets=target)
    assert built.variant.fallback_nodes == 0
    np.savez(tmp_path / "in.npz", a=[1 << 40, -(1 << 50), (1 << 32) - 1], b=[5, 7, 1])
    ran = command("run", built.bundle, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    assert ran.returncode == 0, ran.stderr
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [(1 << 40) + 5, 7 - (1 << 50), 1 << 32]


def test_vulkan_with_odd_sizes_of_bools_and_a_fallback_between_clusters(shop, mesa):
    text = """g (float[n,3] x, bool[n,3] keep) => (bool[n,3] positive, float[n,3] y) <float zero = {0}> {
        kept = Where(keep, x, zero)
        turned = Neg(kept)
        positive = Greater(turned, zero)
        y = Softmax(turned)
    }"""
    built = shop.build(text, targets="vulkan", variants=[{"n": 5}, {}], options={"opt_out": ["Neg"]})
    assert [[each.op for each in v.fallbacks] for v in built.report.jobs[0].variants] == [["Neg"]] * 2
    verified = command("verify", built.bundle)
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert verified.stdout.count("agrees") == 2


def built_with_no_gpu(lab, text, target):
    lab.prelude = f"import os\nos.environ.update({NO_GPU!r})"
    with mock.patch.dict(os.environ, NO_GPU):
        built = lab.build(text, targets=[target])
    assert {shard.check for shard in built.variant.shards} == {"passed_on_host"}
    return built


def test_vulkan_code_that_was_built_with_no_gpu_is_given_no_empty_tensor(lab, mesa, tmp_path):
    built = built_with_no_gpu(lab, "g (float[n,3] x) => (float[n,3] y) { y = Neg(x) }", "vulkan")
    np.savez(tmp_path / "in.npz", x=np.zeros((0, 3), np.float32))
    ran = command("run", built.bundle, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    assert ran.returncode == 0, ran.stderr
    assert np.load(tmp_path / "out.npz")["y"].shape == (0, 3)


@pytest.mark.parametrize(
    ("target", "reasons"), [("vulkan", ()), ("vulkan-baseline", ("float16", "whole words"))]
)
def test_vulkan_code_that_was_built_with_no_gpu_is_right_on_one(lab, mesa, target, reasons):
    text = """g (float16[1,3,7,7] x, float[3,1,3,3] w, bool[3,5,5] keep) => (float[1,3,5,5] y) <float zero = {0}> {
        wide = Cast<to = 1>(x)  c = Conv<group = 3>(wide, w)  y = Where(keep, c, zero)
    }"""
    built = built_with_no_gpu(lab, text, target)
    for fallback, reason in zip(built.variant.fallbacks, reasons, strict=True):
        assert reason in fallback.reason
    verified = command("verify", built.bundle)
    assert verified.returncode == 0 and "agrees" in verified.stdout, verified.stdout + verified.stderr


def test_results_stay_on_a_vulkan_device_and_are_fed_back(shop, mesa):
    text = "g (float[3] x, int32[3] at) => (float[3] y, int32[3] next) { y = Gather(x, at)\n next = Add(at, at) }"
    bundle = shop.build(text, targets=["vulkan", "host"]).bundle
    program = f"""
import numpy as np, pytest, farm_runtime
session = farm_runtime.InferenceSession({str(bundle)!r}, providers=["VulkanExecutionProvider"])
binding = session.io_binding()
binding.bind_cpu_input("x", np.array([1, 2, 3], np.float32))
binding.bind_cpu_input("at", np.array([1, -1, 0], np.int32))
for _ in range(2):
    for name in ("y", "next"):
        binding.bind_output(name, "vulkan")
    session.run_with_iobinding(binding)
    y, following = binding.get_outputs()
    binding.bind_ortvalue_input("x", y)
    binding.bind_ortvalue_input("at", following)
with pytest.raises(farm_runtime.InputError, match="index 4"):
    session.run_with_iobinding(binding)
on_cpu = farm_runtime.load({str(bundle)!r}, target="host").run(["y"], {{"x": y, "at": [2, 1, 0]}})
print(y.device_name(), y.numpy().tolist(), on_cpu[0].tolist())
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said == "vulkan [1.0, 3.0, 2.0] [2.0, 3.0, 1.0]\n"
