"""Cutting inside If, Loop and Scan, and pinning the inputs that decide them."""

import numpy as np
import onnx
import pytest

import farm
from tests.harness.building import parse
from tests.harness.stock import assert_stock_agrees

RANDOM = np.random.default_rng(0)
YES, NO = np.array(True), np.array(False)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def with_weights(text, *names):
    """Each is large enough for a kernel, so the control that reads it is cut inside."""
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(floats(64, 64) / 8, name) for name in names)
    return model


MERGED = """
g (bool cached, int64[n] ids, float[n, 64] x, float[p, 64] keys, float[p, 64] values) => (float[?, 64] y) {
    y = If(cached) <
        then_branch = a () => (float[?, 64] r) {
            both = Add(keys, values)  all = Concat<axis = 0>(both, x)  r = MatMul(all, w)
        },
        else_branch = b () => (float[?, 64] s) { rows = Gather(w, ids)  sum = Add(rows, x)  s = MatMul(sum, w) }
    >
}"""


def merged_feeds(cached, ids=(3, 5), keys=4, values=4):
    given = {"cached": np.array(cached), "ids": np.array(ids), "x": floats(2, 64)}
    return given | {"keys": floats(keys, 64), "values": floats(values, 64)}


def test_a_branch_is_held_only_to_its_own_guards(lab):
    built = lab.build(with_weights(MERGED, "w"))
    assert (built.variant.fallback_nodes, built.variant.clusters) == (0, 2)
    unused_ids, dummy_cache = merged_feeds(True, ids=(3, 64)), merged_feeds(False, values=1)
    built.assert_agrees(merged_feeds(True), merged_feeds(False), unused_ids, dummy_cache)
    with pytest.raises(farm.InputError, match="index 64"):
        built.run(**unused_ids | {"cached": NO})
    with pytest.raises(farm.InputError, match="one name"):
        built.run(**dummy_cache | {"cached": YES})
    folder = farm.export(built.bundle, lab.folder / "export").parent
    for cached in (True, False):
        assert_stock_agrees(folder, built.model, merged_feeds(cached))


def test_a_pin_folds_the_branch_away(lab):
    built = lab.build(with_weights(MERGED, "w"), pins={"cached": [True, False]})
    variants = built.report.jobs[0].variants
    assert [(each.pins, each.nodes) for each in variants] == [({"cached": True}, 3), ({"cached": False}, 3)]
    built.assert_agrees(merged_feeds(True), merged_feeds(False), merged_feeds(False, values=1))
    folder = farm.export(built.bundle, lab.folder / "export", pins={"cached": False}).parent
    assert_stock_agrees(folder, built.model, merged_feeds(False))
    built = lab.build(built.model, pins={"cached": "TRUE"})
    assert built.report.compiles == 0
    with pytest.raises(farm.InputError, match='"cached" is pinned to true, got false'):
        built.run(**merged_feeds(False))


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"cahced": True}, 'no input "cahced" to pin.*"cached"'),
        ({"x": 1}, "must have one element"),
        ({"cached": 2}, "its type is bool"),
        ({"cached": "perhaps"}, "should be true, false, a number"),
    ],
)
def test_a_bad_pin_is_refused(lab, pins, message):
    with pytest.raises(farm.FarmError, match=message):
        (job,) = farm.plan(lab.save(with_weights(MERGED, "w")), pins=pins, cache=lab.cache).jobs
        raise farm.FarmError(job.error)


def test_the_layers_in_a_branch_are_found_as_repeats(lab):
    def distinct_and_all(layers):
        steps = [
            (f"{n}_{k}", f"h{n}_{k}", f"h{n + k // 5}_{(k + 1) % 6}") for n in range(layers) for k in range(6)
        ]
        ops = ("Relu", "Tanh", "Erf", "Sigmoid", "Abs", "Neg")
        body = " ".join(f"m{at} = MatMul({x}, w{at}) {y} = {ops[int(at[-1])]}(m{at})" for at, x, y in steps)
        text = f"""g (bool c, float[4, 64] h0_0) => (float[4, 64] y) {{ y = If(c) <
            then_branch = a () => (float[4, 64] h{layers}_0) {{ {body} }},
            else_branch = b () => (float[4, 64] z) {{ z = Neg(h0_0) }} > }}"""
        path = lab.save(with_weights(text, *(f"w{at}" for at, _, _ in steps)))
        variant = farm.plan(path, cache=lab.cache).jobs[0].variants[0]
        return variant.distinct_clusters, variant.clusters

    assert (distinct_and_all(4), distinct_and_all(9)) == ((2, 5), (2, 10))


LOOP = """
g (int64 most, float limit, float[2, 64] x, float[5, 64] table) => (float[2, 64] last, float[?, 2, 64] rows) {
    last, rows = Loop(most, "", x) <body = b (int64 i, bool go, float[2, 64] h)
        => (bool on, float[2, 64] next, float[2, 64] row) {
        product = MatMul(h, w)  picked = Gather(table, i)  next = Add(product, picked)  row = Softsign(next)
        turn = Cast<to = 1>(i)  on = Less(turn, limit)
    }>
}"""


def loop_feeds(most, limit):
    return {
        "most": np.array(most),
        "limit": np.array(limit, np.float32),
        "x": floats(2, 64),
        "table": floats(5, 64),
    }


def test_a_loop_ends_at_its_count_or_its_condition(lab):
    built = lab.build(with_weights(LOOP, "w"))
    assert built.variant.fallback_nodes == 0
    built.assert_agrees(loop_feeds(4, 9), loop_feeds(9, 2), loop_feeds(0, 9))
    with pytest.raises(farm.InputError, match="out of range"):
        built.run(**loop_feeds(6, 9))
    assert_stock_agrees(
        farm.export(built.bundle, lab.folder / "export").parent, built.model, loop_feeds(9, 2)
    )


def test_one_bad_node_in_a_body_costs_only_itself(lab):
    built = lab.build(with_weights(LOOP, "w"), opt_out=["Softsign"])
    assert built.fallback_ops == ["Softsign"]
    built.assert_agrees(loop_feeds(4, 9), loop_feeds(9, 2), loop_feeds(0, 9))


def test_a_scan_along_any_axis_and_in_either_direction(lab):
    built = lab.build("""
    g (float[n] first, float[n, t] x) => (float[n] last, float[n, t] y) {
        last, y = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = b (float[n] sum, float[n] row) => (float[n] next, float[n] out) {
            next = Add(sum, row)  out = Mul(next, row)
        }>
    }""")
    assert built.variant.fallback_nodes == 0
    built.assert_agrees(*({"first": floats(n), "x": floats(n, t)} for n, t in ((3, 5), (1, 1))))
