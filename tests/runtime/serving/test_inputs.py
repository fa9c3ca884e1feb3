"""Wrong inputs get an error that says what was expected, before compiled code reads them."""

import re

import numpy as np
import pytest

import farm
from farm_runtime.engines.reference import Reference
from tests.harness.building import parse

TABLE = {"table": np.arange(200, dtype=np.float32).reshape(100, 2)}


def floats(*shape):
    return np.ones(shape, np.float32)


def refuses(built, message, **feeds):
    with pytest.raises(farm.InputError, match=message):
        built.run(**feeds)


@pytest.fixture(scope="module")
def positional(shop):
    """Positions come from a computed tensor's shape, as in GPT-2, and ids are 32-bit and reshaped."""
    text = """g (int32[b,n] ids) => (float[?,2] y)
        <int64[1] flat = {-1}, int64 zero = {0}, int64 one = {1}> {
            row = Reshape(ids, flat)
            wide = Cast<to = 7>(row)
            words = Gather(table, wide)
            sizes = Shape(words)
            count = Gather(sizes, zero)
            positions = Range(zero, count, one)
            places = Gather(few, positions)
            y = Add(words, places)
        }"""
    built = shop.build(shop.save(text, TABLE | {"few": TABLE["table"][:90]}))
    assert built.variant.fallback_nodes == 0
    return built


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"id": np.arange(2)}, 'no input "id"; did you mean "ids"?'),
        ({}, 'missing input: expected "ids" tensor(int64)'),
        ({"ids": np.arange(2, dtype=np.int32)}, "as int64, got int32"),
        ({"ids": np.zeros(2, "V8")}, "as int64, got |V8"),
        ({"ids": [1.5, 2]}, "got float64"),
        ({"ids": [[1], [2, 3]]}, 'expected "ids"'),
        ({"ids": None}, "got None"),
        ([np.arange(2)], "a dict of arrays by name, got a list"),
        ({"ids": np.zeros((1, 2), np.int64)}, 'no variant fits "ids" [1, 2]'),
        (
            {"ids": np.array([3, 100])},
            "index 100, which is out of range for its table of 100: expected -100 to 99",
        ),
        ({"ids": np.array([3, 4, -101])}, 'input "ids" gives node "e" the index -101'),
    ],
)
def test_a_wrong_input_is_refused_even_after_right_ones(embedder, feeds, message):
    session = farm.load(embedder.bundle)
    for length in (2, 3):
        session.run(None, {"ids": np.arange(length)})
    with pytest.raises(farm.InputError, match=re.escape(message)):
        session.run(None, feeds)


def test_an_unknown_output_is_refused(embedder):
    with pytest.raises(farm.InputError, match='no output "Y"; did you mean "y"'):
        farm.load(embedder.bundle).run(["Y"], {"ids": np.arange(2)})


@pytest.mark.parametrize("ids", [[99, -100], np.array([99, 0, -100])[::2], np.array([99, -100], ">i8")])
def test_lists_views_and_either_byte_order_are_taken(embedder, ids):
    np.testing.assert_array_equal(embedder.run(ids=ids)[0], embedder.run(ids=np.array([99, 0]))[0])


def test_positions_past_their_table(positional):
    positional.assert_agrees(
        *({"ids": np.ones(shape, np.int32)} for shape in [(2, 45), (1, 1), (1, 0), (0, 3)])
    )
    refuses(positional, 'node "places" the index 90, .* table of 90', ids=np.ones((1, 91), np.int32))


def test_ids_that_are_reshaped_and_widened(positional):
    refuses(positional, 'input "ids" gives node "words" the index 100', ids=np.array([[1, 100]], np.int32))


def test_at_sizes_seen_before_the_guards_leave_onnxruntime_alone(positional, monkeypatch):
    session = farm.load(positional.bundle)
    session.run(None, {"ids": np.ones((1, 3), np.int32)})
    monkeypatch.delattr(Reference, "run")
    assert session.run(None, {"ids": np.array([[1, 2, 3]], np.int32)})[0][:, 0].tolist() == [2, 6, 10]


def test_indices_that_are_computed_from_floats(shop):
    text = """g (float[2] x) => (float[2,2] y) <float ten = {10}> {
        scaled = Mul(x, ten)
        ids = Cast<to = 7>(scaled)
        y = Gather(table, ids)
    }"""
    built = shop.build(shop.save(text, TABLE))
    built.assert_agrees({"x": np.array([0.55, 9.95], np.float32)})
    refuses(built, 'the call gives node "y" the index 105', x=np.array([0, 10.5], np.float32))


@pytest.mark.parametrize(
    ("given", "node", "runs", "skips"),
    [
        (
            "bool go",
            """If(go) <then_branch = t () => (float[1,2] a) { a = Gather(table, ids) },
                       else_branch = e () => (float[1,2] b) { b = Neg(x) }>""",
            np.array(True),
            np.array(False),
        ),
        (
            "int64 go",
            """Loop(go, "", x) <body = l (int64 i, bool c, float[1,2] s) => (bool d, float[1,2] t) {
                d = Identity(c)
                a = Gather(table, ids)
                t = Add(s, a)
            }>""",
            np.array(2),
            np.array(0),
        ),
    ],
    ids=["If", "Loop"],
)
def test_an_index_in_a_body_matters_only_if_the_body_runs(shop, given, node, runs, skips):
    text = f"g ({given}, int64[1] ids, float[1,2] x) => (float[1,2] y) {{ y = {node} }}"
    built, x = shop.build(shop.save(text, TABLE)), floats(1, 2)
    built.assert_agrees(
        {"go": runs, "ids": np.array([99]), "x": x}, {"go": skips, "ids": np.array([100]), "x": x}
    )
    refuses(built, "out of range|out of data bounds", go=runs, ids=np.array([100]), x=x)


def test_constant_indices_into_an_input_that_is_too_short(shop):
    text = """g (float[n] x, float[m] z) => (float a, float[70] b) <int64 third = {2}> {
        a = Gather(x, third)
        b = Gather(z, many)
    }"""
    built = shop.build(shop.save(text, {"many": np.arange(70)}))
    built.assert_agrees({"x": floats(3), "z": floats(70)})
    refuses(built, 'node "a" cannot take n=2: the index 2', x=floats(2), z=floats(70))
    refuses(built, 'node "b" the index 69', x=floats(3), z=floats(69))


def test_each_place_of_a_gather_nd_has_its_own_limit(shop):
    built = shop.build(shop.save("g (int64[1,2] at) => (float[1] y) { y = GatherND(table, at) }", TABLE))
    built.assert_agrees({"at": np.array([[99, 1]])})
    refuses(built, "index 2, which is out of range for its table of 2", at=np.array([[1, 2]]))


def test_sizes_that_must_agree_or_broadcast(shop):
    """Unchecked code is wrong where a dynamic dim broadcasts, so only the guard makes this right."""
    built = shop.build(
        """g (float[n] a, float[n] b, float[m] c) => (float[?] z) {
        s = Add(a, b)
        y = Concat<axis = 0>(s, s)
        z = Mul(y, c)
    }""",
        options={"check": False},
    )
    built.assert_agrees(*({"a": floats(2), "b": floats(2), "c": floats(m)} for m in (4, 1)))
    refuses(built, 'n is 2 in "a" but 3 in "b"', a=floats(2), b=floats(3), c=floats(4))
    refuses(
        built,
        r'node "z" cannot take n=2, m=3: expected 2\*n to equal m',
        a=floats(2),
        b=floats(2),
        c=floats(3),
    )
    assert farm.verify(built.bundle).ok


def test_an_image_smaller_than_the_window(shop):
    text = "g (float[1,1,n] x) => (float[1,1,?] y) <float[1,1,4] w = {1, 2, 3, 4}> { y = Conv(x, w) }"
    built = shop.build(text)
    built.assert_agrees({"x": floats(1, 1, 4)})
    refuses(built, 'node "y" cannot take n=2', x=floats(1, 1, 2))


def test_code_that_was_not_checked_on_empty_tensors_never_sees_one(shop, monkeypatch):
    text = """g (float[n] x) => (float y) <int64[1] one = {1}, int64[1] end = {9223372036854775807}> {
        [tail] rest = Slice(x, one, end)
        [sum] y = ReduceSum<keepdims = 0>(rest)
    }"""
    built = shop.build(text, options={"check": False, "scopes": {"first": ["tail"], "second": ["sum"]}})
    built.assert_agrees(*({"x": floats(n)} for n in (3, 1, 0)))
    on_onnxruntime, run = [], Reference.run
    monkeypatch.setattr(
        Reference, "run", lambda self, feeds: on_onnxruntime.append(feeds) or run(self, feeds)
    )
    built.run(x=floats(3))
    built.run(x=floats(1))
    assert [feeds["x0"].shape for feeds in on_onnxruntime] == [(0,)]


def test_positions_past_a_rotary_embedding_s_tables(lab):
    text = """g (float[1,1,2,4] x, float[8,2] cos, float[8,2] sin, int64[1,2] positions) => (float[1,1,2,4] y) {
        y = RotaryEmbedding(x, cos, sin, positions)
    }"""
    built = lab.build(parse(text, opset=23))
    feeds = {"x": floats(1, 1, 2, 4), "cos": floats(8, 2), "sin": floats(8, 2)}
    built.assert_agrees(feeds | {"positions": np.array([[0, 7]])})
    refuses(built, "out of range", positions=np.array([[0, 8]]), **feeds)


def test_a_session_goes_on_after_a_call_fails_half_way(shop):
    built = shop.build("""g (float[6] x, int64[2] sides) => (float[?,?] y) {
        n = Neg(x)
        r = Reshape(n, sides)
        y = Abs(r)
    }""")
    session = farm.load(built.bundle)
    with pytest.raises(farm.InputError, match=r"Reshape: the number of elements would change$"):
        session.run(None, {"x": floats(6), "sides": np.array([100, 100])})
    assert session.run(None, {"x": floats(6), "sides": np.array([3, 2])})[0].tolist() == [[1, 1]] * 3
