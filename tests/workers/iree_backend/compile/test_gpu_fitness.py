"""Which GPUs count as able to run a target's code."""

import os
from unittest import mock

import pytest

from farm.targets import resolve_target
from tests.harness.emulation import NO_GPU, software_vulkan
from workers.iree_backend.compile import gpu_fitness
from workers.iree_backend.compile.gpu_fitness import why_gpu_is_unfit
from workers.iree_backend.compile.probe import ProbeError

NVIDIA, AMD = "0x10de", "0x1002"


@pytest.mark.parametrize("name", ["vulkan", "cuda-sm_80", "hip-gfx942"])
def test_a_machine_with_no_gpu_compiles_nothing_to_say_so(name):
    target = resolve_target(name)
    with mock.patch.dict(os.environ, NO_GPU), mock.patch.object(gpu_fitness, "describe_device", None):
        assert why_gpu_is_unfit(target) == f"this machine has no {target.driver} device"


@pytest.mark.parametrize(
    ("name", "maker", "sizes", "matrices", "lack"),
    [
        ("vulkan", AMD, (64, 64), "no", None),
        ("vulkan-ampere", NVIDIA, (32, 32), "yes", None),
        ("vulkan-ampere", NVIDIA, (32, 32), "no", "has no matrix instructions"),
        ("vulkan-ampere", AMD, (32, 64), "yes", "is not by the maker of sm_80"),
        ("vulkan-rdna1", AMD, (32, 64), "no", None),
        ("vulkan-rdna1", AMD, (64, 64), "no", "has no subgroups of 32"),
    ],
)
def test_a_vulkan_device_must_have_what_the_chip_has(
    monkeypatch, tmp_path, name, maker, sizes, matrices, lack
):
    said = (
        f"vendor_id: {maker}\nfeatures: shaderBFloat16CooperativeMatrix=yes cooperativeMatrix={matrices}\n"
        f"subgroup: size={sizes[1]} minSubgroupSize={sizes[0]} maxSubgroupSize={sizes[1]}\n"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(gpu_fitness, "_first_device", lambda _: said)
    monkeypatch.setattr(gpu_fitness, "_trial", lambda *_: gpu_fitness._Passed())
    assert why_gpu_is_unfit(resolve_target(name)) == (lack and f"this machine's vulkan device {lack}")


def test_a_passed_trial_is_remembered_and_a_failed_one_is_not(monkeypatch, tmp_path):
    trial = mock.Mock(side_effect=[ProbeError("it is full"), gpu_fitness._Passed(), ProbeError("it is lost")])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(gpu_fitness, "_first_device", lambda _: "a GPU")
    monkeypatch.setattr(gpu_fitness, "_trial", trial)
    target = resolve_target("cuda-sm_80")
    assert why_gpu_is_unfit(target).endswith("it is full")
    assert why_gpu_is_unfit(target) is why_gpu_is_unfit(target) is None
    assert why_gpu_is_unfit(target, afresh=True).endswith("it is lost")


def test_mesa_s_device_passes_a_trial_only_if_its_answer_is_right():
    with mock.patch.dict(os.environ, software_vulkan()):
        assert "is not by the maker" in why_gpu_is_unfit(resolve_target("vulkan-ampere"))
        assert why_gpu_is_unfit(resolve_target("vulkan"), afresh=True) is None
        wrong = gpu_fitness._doubling(("int64",)).replace("addi", "muli")
        with mock.patch.object(gpu_fitness, "_doubling", return_value=wrong):
            assert "failed a trial: twice" in why_gpu_is_unfit(resolve_target("vulkan"), afresh=True)
