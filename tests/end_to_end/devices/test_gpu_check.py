"""The check of a GPU's code, on Mesa's software driver."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import farm
from tests.harness.emulation import NO_GPU, software_vulkan

pytestmark = pytest.mark.slow

LAYER = "g (float[2,4] x) => (float[2,4] y) <float[4] b = {1, 2, 3, 4}> { s = Add(x, b)  y = Tanh(s) }"


def build(lab, environment, model=LAYER, prelude=""):
    """On a machine with this environment."""
    lab.prelude = f"import os\nos.environ.update({environment!r})\n{prelude}"
    with mock.patch.dict(os.environ, environment):
        return lab.build(model, targets=["vulkan"])


def checks(built):
    return [shard.check for shard in built.variant.shards]


def tasks(built):
    return [(record.task, record.target) for record in built.report.core_usage.records if record.shard]


def without_ray(lab, environment):
    with mock.patch.dict(os.environ, environment), mock.patch("farm.dispatch.dispatcher.Connection", None):
        options = {"min_cluster_size": 1}
        report = farm.build(
            lab.save(LAYER), targets=["vulkan"], options=options, output=lab.output, cache=lab.cache
        )
    (shard,) = report.jobs[0].variants[0].shards
    return shard.check, shard.checked_on


def test_a_cached_plan_is_checked_for_real_once_there_is_a_gpu(lab):
    mesa, here = software_vulkan(), os.uname().nodename
    assert checks(build(lab, NO_GPU)) == ["passed_on_host"]
    assert without_ray(lab, NO_GPU) == ("passed_on_host", here)
    built = build(lab, mesa)
    assert (checks(built), tasks(built)) == (["passed"], [("check", "vulkan")])
    assert without_ray(lab, mesa) == without_ray(lab, NO_GPU) == ("passed", here)


def test_a_driver_s_wrong_answer_is_neither_shipped_nor_cached(lab):
    """Mesa ends every loop after 65,535 turns."""
    text = "g (float[200000] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"
    built = build(lab, software_vulkan(), text)
    (fallback,) = built.variant.fallbacks
    assert "mismatch on this GPU" in fallback.reason and built.warnings
    (script,) = (lab.output / "reproducers").rglob("reproduce.sh")
    assert "--device=vulkan" in script.read_text()
    assert checks(build(lab, NO_GPU, text)) == ["passed_on_host"]


def test_a_gpu_that_is_lost_in_mid_check_is_not_the_code_s_fault(lab):
    losing = f"""
from workers.tasks import shard_task

def lose_it(*_, real=shard_task.ShardTask._checker):
    if not _[0]._request.target.is_cpu:
        os.environ.update({NO_GPU!r})
    return real(*_)

shard_task.ShardTask._checker = lose_it
"""
    assert checks(build(lab, software_vulkan(), prelude=losing)) == ["passed_on_host"]
    assert checks(build(lab, software_vulkan())) == ["passed"]


def test_code_that_only_copies_is_right_in_every_call(lab):
    text = "g (float[64] a, float[64] b) => (float[128] y) { y = Concat<axis = 0>(a, b) }"
    built = build(lab, software_vulkan(), text)
    program = f"""
import numpy as np, farm_runtime
session = farm_runtime.load({str(built.bundle)!r})
calls = [dict(a=np.full(64, n, np.float32), b=np.full(64, -n, np.float32)) for n in (1, 2, 3)]
held = [session.run_with_ort_values(None, feeds)[0] for feeds in calls]
print([each.numpy()[[0, -1]].tolist() for each in held])
"""
    said = subprocess.check_output(
        [sys.executable, "-c", program], text=True, env=os.environ | software_vulkan()
    )
    assert (checks(built), said) == (["passed"], "[[1.0, -1.0], [2.0, -2.0], [3.0, -3.0]]\n")
