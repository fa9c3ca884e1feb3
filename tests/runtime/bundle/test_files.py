"""A bundle on disk: what it holds, that it stands alone, and what happens when it is damaged."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import farm
from farm_runtime.bundle.format import sealed
from tests.harness.building import command

IDS = {"ids": np.arange(2)}


@pytest.fixture
def copy(embedder, tmp_path):
    return shutil.copytree(embedder.bundle, tmp_path / "copy")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_variants_share_the_weights(embedder):
    assert (embedder.bundle / "weights.irpa").stat().st_size < embedder.model.stat().st_size + 3 * 4096


def test_a_weight_that_was_saved_twice_is_stored_once(shop):
    weight = np.random.default_rng(0).standard_normal((2, 1 << 15), np.float32)
    model = shop.save(
        "g (float[2,32768] x) => (float[2,32768] y) { s = Add(x, a)\n y = Mul(s, b) }",
        {"a": weight, "b": weight},
    )
    built = shop.build(model)
    built.assert_agrees({"x": weight + 1})
    assert (built.bundle / "weights.irpa").stat().st_size < weight.nbytes + 3 * 4096


def test_a_moved_bundle_needs_no_model_cache_ray_or_compiler(shop, tmp_path):
    built = shop.build(
        "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { s = Add(x, w)\n y = Neg(s) }",
        cache="doomed",
        options={"opt_out": ["Neg"]},
    )
    moved = shutil.move(built.bundle, tmp_path / "moved")
    for folder in (built.model.parent, built.bundle.parent, shop.folder / "doomed"):
        shutil.rmtree(folder)
    program = f"""
import sys
sys.modules["ray"] = sys.modules["iree.compiler"] = None
import farm
from farm_runtime.bundle.format import sealed
print(farm.load({str(moved)!r}).run(None, {{"x": [10, 20]}})[0].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[-11.0, -22.0]\n"


def test_the_same_model_and_cache_give_the_same_bytes(shop, embedder):
    again = shop.build(
        embedder.model, variants=[{"n": "dynamic"}, {"n": [2, 4]}], options={"share_lengths": False}
    )
    assert contents(again.bundle) == contents(embedder.bundle)


@pytest.mark.parametrize("pattern", ["bundle.json", "weights.irpa", "shards.msgpack", "*.vmfb"])
@pytest.mark.parametrize("kept", [None, 0, 100])
def test_a_missing_or_short_file_is_named(copy, pattern, kept):
    for path in copy.glob(pattern):
        path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(farm.UsageError, match=pattern.lstrip("*")):
        farm.load(copy).run(None, IDS)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_changed_bit_of_the_weights_is_found_by_all_that_open_the_bundle(copy, tmp_path, share):
    weights = bytearray((copy / "weights.irpa").read_bytes())
    weights[int(len(weights) * share)] ^= 1
    (copy / "weights.irpa").write_bytes(weights)
    for opening in (
        farm.load,
        farm.InferenceSession,
        farm.verify,
        lambda it: farm.export(it, tmp_path / "out"),
    ):
        with pytest.raises(farm.UsageError, match=r"weights\.irpa is damaged"):
            opening(copy)


def test_changed_code_is_never_run(copy):
    for path in copy.glob("*.vmfb"):
        code = bytearray(path.read_bytes())
        code[len(code) // 2] ^= 1
        path.write_bytes(code)
    with pytest.raises(farm.UsageError, match=r"\.vmfb is damaged"):
        farm.load(copy).run(None, IDS)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: index.update(format=4, variants="new"), "has format 4; upgrade compile-farm"),
        (lambda index: index.update(variants=[]), "damaged .variants"),
        (lambda index: index.update(parameters=[]), "reads a parameter that the bundle lacks"),
        (lambda index: index["parameters"][0].update(offset=1 << 40), "weights.irpa is damaged"),
        (lambda index: index["variants"][0].update(module="../../elsewhere"), "damaged .variants.0.module"),
        (lambda index: index["variants"][1]["program"].update(outputs=[]), "other inputs or outputs"),
        (
            lambda index: index["variants"][0]["program"]["guards"].update(symbols={"n": [0, 5]}),
            "a guard reads",
        ),
        (lambda index: index["variants"][0]["program"].update(steps=[]), "nothing makes one of the outputs"),
    ],
)
def test_a_wrong_index_is_refused(copy, edit, message):
    index = json.loads((copy / "bundle.json").read_text())
    edit(index)
    (copy / "bundle.json").write_text(json.dumps(sealed(index)))
    with pytest.raises(farm.UsageError, match=message):
        farm.load(copy)


def test_a_link_out_of_the_bundle_is_refused_and_a_link_to_it_is_followed(embedder, copy, tmp_path):
    (tmp_path / "link").symlink_to(copy)
    assert farm.load(tmp_path / "link").run(None, IDS)[0].shape == (2, 256)
    (copy / "weights.irpa").unlink()
    (copy / "weights.irpa").symlink_to(embedder.bundle / "weights.irpa")
    with pytest.raises(farm.UsageError, match=r"weights\.irpa is a link to a file outside the bundle"):
        farm.load(copy)


def test_an_open_session_outlives_its_files(copy):
    session = farm.load(copy)
    shutil.rmtree(copy)
    assert session.run(None, IDS)[0].shape == (2, 256)


def test_the_output_folder_is_mistaken_for_a_bundle(embedder):
    with pytest.raises(farm.UsageError, match=f"did you mean {embedder.bundle}"):
        farm.load(embedder.bundle.parent)


def test_farm_run_reads_and_writes_npz_files(embedder, tmp_path):
    given, result = tmp_path / "in.npz", tmp_path / "out.npz"
    np.savez(given, **IDS)
    assert command("run", embedder.bundle, "--input", given, "--output", result).returncode == 0
    np.testing.assert_array_equal(np.load(result)["y"], embedder.run(**IDS)[0])
    np.savez(given, ids=[1, 100])
    refused = command("run", embedder.bundle, "--input", given, "--output", result)
    assert refused.returncode == 2
    assert "out of range" in refused.stderr
    assert "Traceback" not in refused.stderr
