"""Whole bundles against onnxruntime."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest

import farm
from tests.harness.building import command

CHAIN = """g (float[n,128] x) => (float[n,128] y) {
    a = Add(x, w0)
    b = Neg(a)
    c = Add(b, w1)
    d = Neg(c)
    y = Add(d, w2)
}"""
WEIGHTS = {f"w{n}": np.random.default_rng(n).standard_normal(128, np.float32) for n in range(3)}
SETTINGS = {"dims": {"n": 2}, "options": {"opt_out": ["Neg"]}}


@pytest.fixture(scope="module")
def chain(shop):
    """Compiled clusters 0, 2 and 4, with onnxruntime between them."""
    return shop.build(shop.save(CHAIN, WEIGHTS), **SETTINGS)


def test_a_right_bundle_agrees_and_shows_its_time_in_fallback(chain, embedder):
    mixed, compiled = farm.verify(chain.bundle), farm.verify(embedder.bundle)
    assert mixed.ok
    assert 0 < mixed.variants[0].fallback_share < 1
    assert [(each.agreement.ok, each.fallback_share) for each in compiled.variants] == [(True, 0)] * 3


def test_a_mismatch_names_the_first_cluster_that_differs(chain, tmp_path):
    other = tmp_path / "other.onnx"
    other.write_bytes(chain.model.read_bytes().replace(WEIGHTS["w1"][:1].tobytes(), np.float32(9).tobytes()))
    ran = command("verify", chain.bundle, "--model", other, "--json")
    (variant,) = json.loads(ran.stdout)["variants"]
    assert (ran.returncode, variant["first_differing_cluster"]) == (1, 2)
    assert 'output "y" has' in variant["agreement"]["detail"]
    assert 'at "c"' in variant["agreement"]["detail"]


def test_a_moved_model_can_be_pointed_to(shop, tmp_path):
    built = shop.build(shop.save(CHAIN, WEIGHTS), **SETTINGS)
    moved = built.model.rename(tmp_path / "moved.bin")
    with pytest.raises(farm.UsageError, match="--model"):
        farm.verify(built.bundle)
    assert farm.verify(built.bundle, model=moved).ok


def test_given_inputs_are_the_ones_compared(shop, chain):
    clipped = shop.save(
        CHAIN.replace("a = Add(x, w0)", "m = Min(x, top)\n a = Add(m, w0)"), WEIGHTS | {"top": np.float32(50)}
    )
    assert farm.verify(chain.bundle, model=clipped).ok
    assert not farm.verify(chain.bundle, model=clipped, inputs=[{"x": np.full((2, 128), 60, np.float32)}]).ok
    with pytest.raises(farm.InputError, match=r"expected .* \[2, 128\], got shape \[3, 128\]"):
        farm.verify(chain.bundle, inputs=[{"x": np.ones((3, 128), np.float32)}])


def test_sample_inputs_in_a_manifest_verify_the_build(shop, chain, tmp_path):
    np.savez(tmp_path / "sample.npz", x=np.ones((2, 128), np.float32))
    assert chain.variant.verified is None
    assert shop.build(chain.model, inputs=str(tmp_path / "sample.npz"), **SETTINGS).variant.verified.ok


def test_external_data_behind_the_links_of_the_hub_s_cache(shop, tmp_path, monkeypatch):
    model = shop.save(CHAIN, WEIGHTS, save_as_external_data=True, location="model.data", size_threshold=0)
    repository, commit = tmp_path / "models--owner--repo", "0" * 40
    snapshot = repository / "snapshots" / commit / "onnx"
    for folder in (snapshot, repository / "blobs"):
        folder.mkdir(parents=True)
    for number, file in enumerate(sorted(model.parent.iterdir())):
        shutil.move(file, repository / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../../blobs/{number}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    built = shop.build(f"hf://owner/repo@{commit}/onnx/model.onnx", verify=True, **SETTINGS)
    assert built.variant.verified.ok


def test_a_random_model_is_compared_under_one_seed_and_stays_random(shop):
    text = """g (float[2,128] x) => (float[2,128] y, float[2,128] first, float[2,128] second) {
        first = RandomNormalLike(x)
        a = Add(first, w0)
        second = RandomNormalLike(a)
        y = Add(second, w1)
    }"""
    built = shop.build(shop.save(text, WEIGHTS), verify=True)
    assert built.variant.verified.ok
    assert "random ops were given the same noise" in built.variant.verified.detail
    other = shop.save(text, WEIGHTS | {"w1": WEIGHTS["w1"] + 0.01})
    assert not farm.verify(built.bundle, model=other).ok
    session = farm.load(built.bundle)
    draws = [draw for _ in range(2) for draw in session.run(None, {"x": np.ones((2, 128), np.float32)})[1:]]
    assert len({draw.tobytes() for draw in draws}) == 4


def test_nothing_compared_is_no_success(shop):
    built = shop.build("g (float[1,2] x) => (float[1,2] y) { y = Neg(x) }", targets="hip-gfx908", verify=True)
    result = farm.verify(built.bundle)
    if result.variants[0].agreement:
        pytest.skip("this machine has the device")
    assert built.variant.verified is None
    assert (result.ok, result.variants[0].skipped) == (False, "this machine has no hip device")


def test_amplified_rounding_is_excused_and_a_fault_in_the_same_model_is_not(shop):
    """Every input lies on a step of Round, so a model that differs only in its last bits is a whole step off."""
    text = """g (float[256] x) => (float[256] y) <float ten = {10}, float near = {%s}, float gain = {%s}> {
        t = Mul(x, ten)
        n = Mul(t, near)
        r = Round(n)
        y = Mul(r, gain)
    }"""
    built = shop.build(text % (1, 1))
    inputs = [{"x": (np.arange(256, dtype=np.float32) % 8 * 2 + 1) / 4}]
    excused = farm.verify(built.bundle, inputs=inputs, model=shop.save(text % (1.0000001, 1)))
    assert excused.ok
    assert (
        "is 1, which is within how far onnxruntime differs from itself"
        in excused.variants[0].agreement.detail
    )
    assert not farm.verify(built.bundle, inputs=inputs, model=shop.save(text % (1, 1.07))).ok


def test_generated_inputs_find_a_dim_that_is_the_sum_of_two_others(shop):
    text = """g (float[past] cache, float[new] x, int64[total] mask) => (int64[?] y)
        <int64 zero = {0}, int64 one = {1}> {
        both = Concat<axis = 0>(cache, x)
        count = Size(both)
        places = Range(zero, count, one)
        y = Gather(mask, places)
    }"""
    assert shop.build(text, verify=True).variant.verified.ok
