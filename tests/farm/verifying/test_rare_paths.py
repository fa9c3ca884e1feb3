"""Real builds of models with a path that ordinary inputs do not take."""

import json

import numpy as np

import farm
from tests.harness.building import command

FORCED = """g (float[8] x, int64 n) => (float[8] y) <int64 k = {1000000}> {
    square = Mul(n, n)
    rare = Equal(square, k)
    [gate] y = If(rare) <
        then_branch = t () => (float[8] a) { a = Sqrt(x) }, else_branch = e () => (float[8] b) { b = Neg(x) }>
}"""
HIDDEN = """g (float[8] x, bool c) => (float[8] y) <float low = {-1e30}> {
    [gate] y = If(c) <
        then_branch = t () => (float[8] a) { s = Abs(x)  w = Where(c, s, low)  a = Min(w, low) },
        else_branch = e () => (float[8] b) { b = Neg(x) }>
}"""


def test_a_forced_branch_passes_and_verify_says_that_its_inputs_did_not_take_it(lab):
    built = lab.build(FORCED)
    assert ([shard.check for shard in built.variant.shards], built.fallback_ops) == (["passed"], [])
    branch = 'the then branch of If "gate"'
    assert f"  not taken: {branch}" in command("verify", built.bundle).stdout.splitlines()
    (variant,) = json.loads(farm.verify(built.bundle).model_dump_json())["variants"]
    assert variant["untaken_branches"] == [branch]
    assert "did not take 1 of the model's 2 branches" in variant["agreement"]["detail"]
    both = farm.verify(
        built.bundle, inputs=[{"x": np.ones(8, np.float32), "n": np.array(n)} for n in (1000, 3)]
    )
    assert both.ok and both.variants[0].untaken_branches == ()


def test_a_shard_with_a_path_that_is_never_seen_is_cut_until_it_is_and_that_plan_is_cached(lab):
    built = lab.build(HIDDEN)
    assert ({shard.check for shard in built.variant.shards}, built.fallback_ops) == ({"passed"}, [])
    assert len(built.variant.shards) > 1 and not any("If" in shard.ops for shard in built.variant.shards)
    built.assert_agrees(*({"x": np.ones(8, np.float32), "c": np.array(side)} for side in (True, False)))
    assert not lab.build(HIDDEN).report.core_usage.records
