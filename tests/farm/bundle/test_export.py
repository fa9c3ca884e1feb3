"""Exported folders, under the stock runtime."""

import shutil

import numpy as np
import pytest

import farm
from tests.building import command
from tests.farm.bundle.stock import assert_stock_agrees


def test_an_exported_folder_stands_alone(embedder, tmp_path):
    ran = command("export", embedder.bundle, "--target=host", "--dim", "n=4", "-o", tmp_path / "first")
    assert ran.returncode == 0, ran.stderr
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    assert sorted(path.name for path in moved.iterdir()) == ["model.vmfb", "run.flags", "weights.irpa"]
    assert_stock_agrees(moved, embedder.model, {"ids": np.arange(4)})


def test_with_no_dims_given_the_dynamic_variant_is_exported(embedder, tmp_path):
    farm.export(embedder.bundle, tmp_path)
    for length in (1, 7):
        assert_stock_agrees(tmp_path, embedder.model, {"ids": np.arange(length)})


def test_several_inputs_and_outputs_keep_the_model_s_order(shop, tmp_path):
    built = shop.build(
        """g (float[2] x, float[2] w, int32[2] k, bool[2] mask, uint8[2] small, float[1] unused)
            => (bool[2] big, float[2] y, float[2] x, int32[2] twice, float[2] y) <float[2] w = {10, 20}> {
            s = Add(x, w)
            f = Cast<to = 1>(small)
            y = Where(mask, s, f)
            twice = Add(k, k)
            big = Greater(y, f)
        }""",
        options={"max_cluster_size": 3},
    )
    farm.export(built.bundle, tmp_path)
    feeds = {
        "x": np.array([1, 2], np.float32),
        "k": np.array([-3, 4], np.int32),
        "mask": np.array([True, False]),
        "small": np.array([5, 200], np.uint8),
        "unused": np.zeros(1, np.float32),
    }
    assert_stock_agrees(tmp_path, built.model, feeds)


def test_an_unclear_choice_lists_the_variants(shop, tmp_path):
    built = shop.build(
        "g (float[a,b] x) => (float[a,b] y) { y = Neg(x) }", variants=[{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    )
    with pytest.raises(farm.UsageError, match=r"several variants fit.*\n  host a=1 b=2\n  host a=3 b=4"):
        farm.export(built.bundle, tmp_path)
    with pytest.raises(farm.UsageError, match="no variant fits"):
        farm.export(built.bundle, tmp_path, dims={"a": 2})
    assert farm.export(built.bundle, tmp_path, dims={"a": 3}) == tmp_path / "run.flags"


def test_fallback_nodes_prevent_it_and_are_named(shop, tmp_path):
    built = shop.build(
        "g (float[1,2] x) => (float[1,2] y) { n = Neg(x)\n [last] y = Abs(n) }", options={"opt_out": ["Abs"]}
    )
    with pytest.raises(farm.FarmError, match=r'on onnxruntime:\n  "last" \(Abs\): .*opt'):
        farm.export(built.bundle, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_bundle_is_never_overwritten(embedder):
    with pytest.raises(farm.UsageError, match="holds a bundle"):
        farm.export(embedder.bundle, embedder.bundle)


@pytest.mark.parametrize(("target", "device"), [("vulkan", "vulkan"), ("cuda-sm_80", "cuda")])
def test_a_mask_s_cast_is_compiled_linked_and_exported_for_a_gpu(shop, tmp_path, target, device):
    built = shop.build("g (int64[128] mask) => (float[128] y) { y = Cast<to = 1>(mask) }", targets=target)
    assert f"--device={device}\n" in farm.export(built.bundle, tmp_path).read_text()
