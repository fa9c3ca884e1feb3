"""`precision=bf16`, from the option to `farm verify`."""

import platform

import numpy as np
import onnx
import pytest

import farm
from farm.cli.summary import build_summary
from tests.harness.building import parse
from workers import backend


def layer(scale=1.0):
    model = parse("g (float[16,64] x) => (float[16,48] y) { h = MatMul(x, w)  y = Relu(h) }")
    weights = np.random.default_rng(0).standard_normal((64, 48), np.float32) * np.float32(scale)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def test_the_error_is_reported_and_verify_allows_for_it_and_no_more(lab, monkeypatch):
    """A CPU without bfloat16 computes the same numbers by plain operations."""
    monkeypatch.setattr(backend, "has_bfloats", lambda _: True)
    built = lab.build(layer(), precision="bf16", verify=True)
    (shard,) = built.variant.shards
    assert (shard.recipe, shard.precision, shard.check, built.warnings) == (
        "kernels-bf16",
        "bf16",
        "passed",
        [],
    )
    assert 1e-3 < shard.relative_error < 5e-3
    assert built.variant.verified.ok and 1e-3 < built.variant.verified.relative_error < 5e-3
    assert "bfloat16 products in 1 shard, each off by up to 0." in "".join(
        build_summary(built.report, lab.output)
    )
    assert not farm.verify(built.bundle, model=lab.save(layer(1.01), "other")).ok


def test_a_target_without_bfloat16_shares_the_exact_code_and_the_build_says_so(lab, monkeypatch):
    monkeypatch.setattr(backend, "has_bfloats", lambda _: False)
    lab.build(layer())
    built = lab.build(layer(), precision="bf16")
    assert built.report.compiles == 0
    assert [(shard.precision, shard.relative_error) for shard in built.variant.shards] == [("exact", None)]
    (warning,) = built.warnings
    assert "precision=bf16 changes nothing" in warning and "lacks bfloat16" in warning


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the target is an x86 CPU")
def test_a_build_for_a_cpu_with_bfloat16_is_checked_on_any_other(lab):
    (shard,) = lab.build(layer(), targets="znver4", precision="bf16").variant.shards
    assert (shard.recipe, shard.precision) == ("kernels-bf16", "bf16")
    assert shard.check.startswith("passed") and shard.relative_error > 1e-3
