"""A call that the model cannot take is refused by a session, and by an exported module on its own."""

import numpy as np
import onnx
import pytest

import farm
from tests.harness.building import parse
from tests.harness.stock import assert_stock_agrees, refusal_of_stock, stock_context

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def model_of(text, **weights):
    model = parse(text, 21, com_microsoft=1)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


def exported(built, **choice):
    assert built.variant.fallback_nodes == 0, built.variant.fallbacks
    return farm.export(built.bundle, built.bundle.parent / "export", **choice).parent


BAD_CALLS = {
    "updates that data make too few": (
        """g (float[n, 8] d, bool[n] m, float[k, 8] u) => (float[n, 8] y) {
            z = NonZero(m)  at = Transpose(z)  [culprit] y = ScatterND(d, at, u) }""",
        {},
        {"d": floats(6, 8), "m": np.ones(6, bool), "u": floats(6, 8)},
        {"u": floats(2, 8)},
    ),
    "the top 5 of 3": (
        "g (float[n] x) => (float[5] y, int64[5] at) { [culprit] y, at = TopK(x, k) }",
        {"k": np.int64([5])},
        {"x": floats(9)},
        {"x": floats(3)},
    ),
    "a target that has too few elements": (
        "g (float[n] x, float[m] like) => (float[?, 2] y) { s = Shape(like)  t = Concat<axis = 0>(s, two)"
        "  [culprit] y = Reshape(x, t) }",
        {"two": np.int64([2])},
        {"x": floats(6), "like": floats(3)},
        {"like": floats(2)},
    ),
    "a k that is data": (
        "g (float[4] x, int64[1] k) => (float[?] y, int64[?] at) { [culprit] y, at = TopK(x, k) }",
        {},
        {"x": floats(4), "k": np.int64([2])},
        {"k": np.int64([5])},
    ),
    "indices that are wider than the data": (
        "g (float[3, n] x, int64[2, m] at) => (float[2, m] y) { [culprit] y = GatherElements(x, at) }",
        {},
        {"x": floats(3, 4), "at": np.ones((2, 4), np.int64)},
        {"at": np.ones((2, 4000), np.int64)},
    ),
    "an integer image that is too small": (
        "g (uint8[1, 1, n, 5] x) => (int32[1, 1, ?, 3] y) { [culprit] y = ConvInteger(x, w) }",
        {"w": np.ones((1, 1, 3, 3), np.uint8)},
        {"x": np.ones((1, 1, 4, 5), np.uint8)},
        {"x": np.ones((1, 1, 1, 5), np.uint8)},
    ),
    "an index that was a float": (
        "g (float[n] x) => (float[n, 8] y) { r = Sqrt(x)  at = Cast<to = 7>(r)  [culprit] y = Gather(t, at) }",
        {"t": floats(16, 8)},
        {"x": np.float32([1, 9])},
        {"x": np.float32([1, 1e18])},
    ),
    "a label": (
        """g (float[n, 5] x, int64[n] labels) => (float y) {
            [culprit] y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, labels) }""",
        {},
        {"x": floats(3, 5), "labels": np.int64([4, -100, 0])},
        {"labels": np.int64([4, 1 << 40, 0])},
    ),
    "a divisor of 0": (
        "g (int32[2] a, int32[2] b) => (int32[2] y) { [culprit] y = Div(a, b) }",
        {},
        {"a": np.int32([7, 8]), "b": np.int32([2, -1])},
        {"b": np.int32([2, 0])},
    ),
    "a negative id": (
        """g (int32[b, s] ids) => (float[b, s, 8] y) {
            [culprit] y, m = com.microsoft.EmbedLayerNormalization(ids, "", w, p, "", g, o) }""",
        {"w": floats(50, 8), "p": floats(32, 8), "g": floats(8), "o": floats(8)},
        {"ids": np.int32([[1, 2, 49]])},
        {"ids": np.int32([[1, 2, -1]])},
    ),
    "rotary positions that run past their table": (
        """g (float[1, 1, s, 4] x, int64[1] first) => (float[1, 1, s, 4] y) {
            [culprit] y = com.microsoft.RotaryEmbedding(x, first, cos, sin) }""",
        {"cos": floats(8, 2), "sin": floats(8, 2)},
        {"x": floats(1, 1, 3, 4), "first": np.int64([5])},
        {"first": np.int64([6])},
    ),
    "an index that follows from a loop's state": (
        """g (int64 turns, int64 start) => (int64 last) {
            last = Loop(turns, "", start) <body = b (int64 i, bool go, int64 at) => (bool on, int64 next) {
                on = Identity(go)  [culprit] next = Gather(links, at) }> }""",
        {"links": np.int64([*range(1, 20), 1 << 30])},
        {"turns": np.array(20), "start": np.array(0)},
        {"turns": np.array(21)},
    ),
}


@pytest.mark.parametrize("kind", BAD_CALLS)
def test_a_bad_call_is_refused_by_name_and_the_next_one_works(lab, kind):
    text, weights, good, changes = BAD_CALLS[kind]
    built, bad = lab.build(model_of(text, **weights)), good | changes
    built.assert_agrees(good)
    session, main = farm.load(built.bundle), stock_context(exported(built))
    expected = session.run(None, good)
    with pytest.raises(farm.InputError, match='node "culprit"'):
        session.run(None, bad)
    with pytest.raises(
        (RuntimeError, ValueError, IndexError), match=r"INVALID_ARGUMENT|OUT_OF_RANGE|PRECONDITION"
    ):
        main(*bad.values())
    np.testing.assert_equal(session.run(None, good), expected)
    np.testing.assert_equal(main(*good.values()), expected)


def test_the_layer_that_refuses_is_named_although_the_layers_share_their_code(lab):
    layers = " ".join(
        f"[pick{n}] g{n} = Gather(t{n}, ids{n})  a{n} = Add(h{n}, g{n})  h{n + 1} = Tanh(a{n})"
        for n in range(3)
    )
    model = model_of(
        f"g (float[2, 4] h0, int64[2] ids0, int64[2] ids1, int64[2] ids2) => (float[2, 4] h3) {{ {layers} }}",
        **{f"t{n}": floats(9, 4) for n in range(3)},
    )
    built = lab.build(model, scopes={f"layer{n}": [f"pick{n}"] for n in range(3)})
    assert built.variant.distinct_clusters < built.variant.clusters
    good = {"h0": floats(2, 4), **{f"ids{n}": np.int64([0, 8]) for n in range(3)}}
    for n in range(3):
        with pytest.raises(farm.InputError, match=f'input "ids{n}" gives node "pick{n}" the index 9'):
            built.run(**good | {f"ids{n}": np.int64([0, 9])})


def test_one_shard_tests_more_tables_than_a_kernel_can_read_and_names_the_first_bad_index(lab):
    fields = range(40)
    inputs = ", ".join(f"int64[n] ids{n}" for n in fields)
    picks = " ".join(f"[pick{n}] g{n} = Gather(t{n}, ids{n})" for n in fields)
    joined = f"y = Concat<axis = 1>({', '.join(f'g{n}' for n in fields)})"
    tables = {f"t{n}": floats(9 + n, 1) for n in fields}
    built = lab.build(model_of(f"g ({inputs}) => (float[n, 40] y) {{ {picks} {joined} }}", **tables))
    assert (built.variant.clusters, built.variant.fallback_nodes) == (1, 0)
    good = {f"ids{n}": np.int64([0, 8 + n]) for n in fields}
    built.assert_agrees(good)
    for bad in ((0,), (17, 39), (39,)):
        with pytest.raises(farm.InputError, match=f'node "pick{bad[0]}" the index 99'):
            built.run(**good | {f"ids{n}": np.int64([0, 99]) for n in bad})


def test_an_export_refuses_what_a_session_leaves_to_onnxruntime(lab):
    model = model_of(
        "g (float[n] a, float[n] b, float[m] c) => (float[?] y) { s = Add(a, b)  y = Mul(s, c) }"
    )
    model.graph.node[1].name = 'a "name" with \\ and \n'
    built = lab.build(model, check=False)
    folder = exported(built)
    for (a, b, c), why in {(3, 3, 1): "does not broadcast", (0, 0, 0): "is empty"}.items():
        feeds = {"a": floats(a), "b": floats(b), "c": floats(c)}
        built.assert_agrees(feeds)
        assert why in refusal_of_stock(folder, feeds.values())
    assert 'node "a "name" with \\\\ and \\n"' in refusal_of_stock(folder, [floats(3), floats(3), floats(2)])
    assert 'n differs in "a" and "b"' in refusal_of_stock(folder, [floats(3), floats(2), floats(3)])
    assert '"c" must have 1 dims' in refusal_of_stock(folder, [floats(3), floats(3), floats(3, 1)])


def test_an_export_takes_only_its_own_size_of_those_that_share_its_code(lab):
    model = model_of("g (float[b, n, 64] x) => (float[b, n, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    built = lab.build(model, dims={"n": [4, 8]})
    assert len(list(built.bundle.glob("*.vmfb"))) == 1
    for own, others in ((4, (8, 5)), (8, (4, 5))):
        folder = exported(built, dims={"n": own})
        assert_stock_agrees(folder, built.model, {"x": floats(3, own, 64)})
        for other in others:
            assert 'dim 1 of input "x"' in refusal_of_stock(folder, [floats(3, other, 64)])


@pytest.mark.parametrize(
    ("kind", "pin", "other"), [("bool", True, False), ("int64", -3, 253), ("float", 0.0, -0.0)]
)
def test_an_export_holds_an_input_to_its_pin(lab, kind, pin, other):
    text = f"g ({kind} k, float[2] x) => (float[2] y) {{ f = Cast<to = 1>(k)  y = Mul(x, f) }}"
    built, dtype = lab.build(text, pins={"k": pin}), np.float32 if kind == "float" else kind
    folder = exported(built)
    assert_stock_agrees(folder, built.model, {"k": np.array(pin, dtype), "x": floats(2)})
    assert "pins it" in refusal_of_stock(folder, [np.array(other, dtype), floats(2)])


def test_a_pin_takes_the_place_of_a_default_in_an_export(lab):
    text = "g (float k, float[2] x) => (float[2] y) <float k = {1}> { y = Mul(x, k) }"
    folder = exported(lab.build(text, pins={"k": 3}))
    main = stock_context(folder)
    assert main(np.load(folder / "default0.npy"), np.float32([1, 2]))[0].tolist() == [3, 6]


def test_an_export_holds_a_call_only_to_the_guards_of_the_branch_that_it_takes(lab):
    built = lab.build("""g (bool c, float[n] a, float[m] b) => (float[?] y) { y = If(c) <
        then_branch = t () => (float[?] r) { r = Add(a, b) }, else_branch = e () => (float[?] s) { s = Neg(a) } > }""")
    folder, unequal = exported(built), {"a": floats(3), "b": floats(2)}
    assert_stock_agrees(folder, built.model, {"c": np.array(False), **unequal})
    assert "expected n to equal m" in refusal_of_stock(folder, [np.array(True), *unequal.values()])


@pytest.mark.parametrize(
    "text",
    [
        'g (float[a, 3, 8] p, float[b, 8, 2] q) => (y) { y = Einsum<equation = "bij,bjk->bik">(p, q) }',
        "g (float[a, 3, 8] p, float[b, 3, 8] q) => (y) { y = com.microsoft.SkipLayerNormalization(p, q, g) }",
        "g (float[a, 2, 3, 8] p, float[b, 2, 5, 8] q) => (y) { y = Attention(p, q, q) }",
    ],
)
def test_inputs_whose_batch_dims_are_named_apart_are_compiled(lab, text):
    model = model_of(text, g=floats(8))
    model.opset_import[0].version = 23
    built = lab.build(model)
    assert built.variant.fallback_nodes == 0
    shapes = [[dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]] for value in model.graph.input]
    built.assert_agrees({"p": floats(4, *shapes[0]), "q": floats(4, *shapes[1])})
    with pytest.raises(farm.InputError, match=r"a=4, b=3|b=3, a=4"):
        built.run(p=floats(4, *shapes[0]), q=floats(3, *shapes[1]))
