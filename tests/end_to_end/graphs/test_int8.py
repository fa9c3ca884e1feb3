"""`precision=int8`, from the option to a session, `farm verify` and an export."""

import platform

import numpy as np
import onnx
import pytest

import farm
from farm_runtime.bundle.format import WEIGHTS, read_index
from farm_runtime.engines.reference import Reference
from tests.harness.building import parse
from tests.harness.stock import run_on_stock
from workers.check.compare import relative_error

WIDTH, WORDS = 200, 300
X = np.random.default_rng(1).standard_normal((5, WIDTH), np.float32)


def with_weights(text, dtype=np.float32, seed=0, **shapes):
    model, random = parse(text), np.random.default_rng(seed)
    for name, given in shapes.items():
        array = random.standard_normal(given) / WIDTH**0.5 if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(dtype), name))
    return model


def block(seed=0, gains=None):
    text = f"""g (float[rows,{WIDTH}] x) => (float[rows,{WIDTH}] y) {{
        n = LayerNormalization(x, gains)  h = MatMul(n, up)  r = Relu(h)  y = Gemm<transB=1>(r, down) }}"""
    gains = np.ones(WIDTH) if gains is None else gains
    return with_weights(text, seed=seed, gains=gains, up=(WIDTH, 600), down=(WIDTH, 600))


def error_of(built, feeds, **how):
    actual, expected = farm.load(built.bundle, **how).run(None, feeds), Reference(str(built.model)).run(feeds)
    return relative_error(actual[0], expected[0])


def test_a_bundle_is_small_near_the_model_and_the_same_in_any_batch_and_export(lab):
    built = lab.build(block(), precision="int8", verify=True)
    (shard,) = built.variant.shards
    assert (shard.recipe, shard.precision, shard.check, built.warnings) == (
        "kernels-int8",
        "int8",
        "passed",
        [],
    )
    assert built.variant.verified.ok and 5e-3 < built.variant.verified.relative_error < 2e-2
    assert (built.bundle / WEIGHTS).stat().st_size < 0.28 * built.model.stat().st_size
    (y,) = built.run(x=np.concatenate([X, 1e6 * X, np.nan * X]))
    for rows in (slice(0, 1), slice(1, 5), slice(0, 0)):
        np.testing.assert_array_equal(built.run(x=X[rows])[0], y[rows], strict=True)
    farm.export(built.bundle, lab.folder / "export")
    np.testing.assert_array_equal(run_on_stock(lab.folder / "export", [X], 1)[0], y[:5])
    other = block()
    other.graph.initializer[2].CopyFrom(
        onnx.numpy_helper.from_array(1.06 * onnx.numpy_helper.to_array(other.graph.initializer[2]), "down")
    )
    assert not farm.verify(built.bundle, model=lab.save(other, "other")).ok

    # A fine-tune needs no compile, and a norm's large gains do not drown the other channels.
    gains = np.where(np.arange(WIDTH) % 100, 1.0, 12.0)
    tuned = block(seed=1, gains=gains)
    up = onnx.numpy_helper.to_array(tuned.graph.initializer[1]) / gains[:, None] ** 2
    tuned.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(up.astype(np.float32), "up"))
    built = lab.build(tuned, precision="int8")
    assert built.report.compiles == 0
    assert error_of(built, {"x": X + 10 * (gains > 1).astype(np.float32)}) < 3e-2


@pytest.mark.parametrize("kind", ["float", pytest.param("float16", marks=pytest.mark.slow)])
def test_a_tied_weight_is_kept_both_ways_and_onnxruntime_can_take_over_a_call(lab, kind):
    text = f"""g (int64[rows] ids, {kind}[others,{WIDTH}] added) => ({kind}[?,{WORDS}] y) {{
        e = Gather(table, ids)  h = Add(e, added)  t = Transpose(table)  y = MatMul(h, t) }}"""
    dtype = np.float16 if kind == "float16" else np.float32
    built = lab.build(with_weights(text, dtype, table=(WORDS, WIDTH)), precision="int8")
    assert sorted(each.narrowed_axis or 0 for each in read_index(built.bundle).parameters) == [-1, 0]
    for added in (X, X[:1]):  # A dim that broadcasts takes the step off compiled code.
        assert 3e-3 < error_of(built, {"ids": np.arange(5), "added": added.astype(dtype)}) < 2e-2


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86 CPUs")
def test_a_target_without_kernels_keeps_its_floats_beside_one_that_narrows(lab):
    built = lab.build(block(), precision="int8", targets=["x86-64", "x86-64-v3", "neoverse-n1"])
    shards = [variant.shards[0] for variant in built.report.jobs[0].variants]
    assert [(each.precision, each.check[:6]) for each in shards] == [
        (p, "passed") for p in ("exact", "int8", "int8")
    ]
    assert sum("precision=int8 changes nothing in variant x86-64," in each for each in built.warnings) == 1
    assert sum(bool(each.narrowed_axis) for each in read_index(built.bundle).parameters) == 2
    assert (
        error_of(built, {"x": X}, target="x86-64")
        < 1e-5
        < error_of(built, {"x": X}, target="x86-64-v3")
        < 2e-2
    )


@pytest.mark.slow
def test_a_shard_whose_int8_code_is_wrong_gets_exact_code_and_its_floats(lab):
    lab.prelude = "from workers.iree_backend.kernels.families import rotation; rotation.STEPS = 126"
    built = lab.build(block(), precision="int8")
    (shard,) = built.variant.shards
    assert (shard.recipe, [(each.recipe, each.kind) for each in shard.attempts]) == (
        "kernels",
        [("kernels-int8", "mismatch")],
    )
    built.assert_agrees({"x": X})


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [{"dims": {"rows": [1, 5]}}, {"dims": {"rows": 5}, "tuning": "tune"}], ids=["shared", "tuned"]
)
def test_bound_sizes_share_the_code_or_are_tuned(lab, how):
    built = lab.build(block(), precision="int8", verify=True, **how)
    for variant in built.report.jobs[0].variants:
        assert [shard.precision for shard in variant.shards] == ["int8"] and not variant.static_because
        assert variant.verified.ok and all(each.latency for each in variant.shards[0].candidates)
    assert not built.warnings


@pytest.mark.slow
def test_a_branch_that_no_trial_takes_is_probed_beside_narrowed_products(lab):
    text = f"""g (float[rows,{WIDTH}] x) => (float[rows,64] y) {{
        h = MatMul(x, w)  far = Constant<value = float {{1e20}}>()  s = Sigmoid(h)  c = Greater(s, far)
        n = Neg(h)  y = Where(c, n, h) }}"""
    built = lab.build(with_weights(text, w=(WIDTH, 64)), precision="int8")
    assert [(each.precision, each.check, each.nodes) for each in built.variant.shards] == [
        ("int8", "passed", 5)
    ]
