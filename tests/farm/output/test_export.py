"""Exported folders, under the stock runtime."""

import re
import shutil

import numpy as np
import pytest

import farm
from tests.harness.building import command
from tests.harness.stock import assert_stock_agrees
from tests.releases.stored import RELEASED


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


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_several_variants_share_one_folder_and_one_archive(embedder, tmp_path):
    farm.export(embedder.bundle, tmp_path, all_variants=True)
    stems = ["host-n=2", "host-n=4", "host"]
    assert names_in(tmp_path) == [
        *(stem + end for stem in stems for end in (".flags", ".vmfb")),
        "weights.irpa",
    ]
    for stem, length in zip(stems, (2, 4, 7), strict=True):
        assert_stock_agrees(tmp_path, embedder.model, {"ids": np.arange(length)}, flags=f"{stem}.flags")


def test_an_export_replaces_an_earlier_one_and_leaves_the_rest(embedder, tmp_path):
    (tmp_path / "mine.flags").write_text("--module=mine.vmfb\n")
    (tmp_path / "mine.vmfb").touch()
    farm.export(RELEASED / "build/lookup", tmp_path, all_variants=True)
    assert farm.export(embedder.bundle, tmp_path, dims={"n": [4, 2]}).name == "host-n=2.flags"
    assert [name for name in names_in(tmp_path) if "vmfb" in name] == [
        "host-n=2.vmfb",
        "host-n=4.vmfb",
        "mine.vmfb",
    ]
    farm.export(embedder.bundle, tmp_path)
    assert names_in(tmp_path) == ["mine.flags", "mine.vmfb", "model.vmfb", "run.flags", "weights.irpa"]


def test_an_export_of_the_first_release_is_replaced_too(embedder, tmp_path):
    flags = farm.export(embedder.bundle, tmp_path)
    flags.write_text(re.sub(r"# (sha256|variant) .*\n", "", flags.read_text()))
    farm.export(embedder.bundle, tmp_path, dims={"n": 4})
    assert "n=4" in flags.read_text()


@pytest.mark.parametrize("name", ["model.vmfb", "weights.irpa", "run.flags"])
@pytest.mark.parametrize("how", ["there before", "edited", "a link"])
def test_a_user_s_file_is_never_overwritten(embedder, tmp_path, name, how):
    folder = tmp_path / "out"
    folder.mkdir()
    if how != "there before":
        farm.export(embedder.bundle, folder)
    if how == "a link":
        (folder / name).symlink_to((folder / name).rename(tmp_path / name))
    else:
        with (folder / name).open("a") as file:
            file.write("--mine\n")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(farm.UsageError, match="is not as an export wrote it"):
        farm.export(embedder.bundle, folder, dims={"n": 4})
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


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
