import numpy as np
import pytest

from passes.shapes import ShapeAnalysis
from passes.shards import encapsulate
from tests.passes.clustering.cutting import assert_same_answers, parse, whole

CONSTANTS = """float[1] one = {1}, float[2] w = {1, 2}, float s = {0.5}, float t = {0.25}, uint8 zero = {3},
    uint8[2,2] q = {1, 2, 3, 4}, int64[1] rest = {-1}, int64[1] first = {0}, int64[2] pick = {1, 0},
    int64[2] shape = {4, 1}"""
MANY = ", ".join(["2"] * 20)


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        ("y = Add(x, one)", ["one"]),
        ("y = Add(x, s)", []),
        ("a = Add(x, w) y = Mul(a, w)", ["w", "w"]),
        ("y = Gather(x, pick)", ["pick"]),
        ("d = Shape<end = 1>(x) at = Expand(rest, d) y = Gather(x, at)", []),
        ("d = Shape(x) at = Expand(pick, d) y = Gather(x, at)", ["pick"]),
        ("i = Cast<to = 7>(length) at = Add(i, rest) y = Gather(x, at)", ["rest"]),
        ("y = Pow(x, one)", []),
        (f"e = Constant<value = float[20,1,1] {{{MANY}}}>() y = Pow(x, e)", ["e"]),
        ("y = Reshape(x, shape)", []),
        ("r = Squeeze(one, first) g = Gather(x, first) y = Add(g, r)", ["one", "first"]),
        ("d = Shape(x) n = Gather(d, first) c = Concat<axis = 0>(n, rest) y = Reshape(x, c)", []),
        ("d = Shape(x) n = Gather(d, first) f = Cast<to = 1>(n) g = Mul(f, one) y = Div(x, g)", ["one"]),
        ('c = Concat<axis = 0>(one, one) y = Resize(x, "", c)', []),
        ("a = Mul(length, one) i = Cast<to = 7>(a) c = Concat<axis = 0>(i, rest) y = Reshape(x, c)", ["one"]),
        ("k = QuantizeLinear(x, s, zero) y = DequantizeLinear(k, t, zero)", ["s", "zero", "t", "zero"]),
        ("h = Identity(s) y = DequantizeLinear(q, h)", ["s", "q"]),
        (
            """k, scale, z = DynamicQuantizeLinear(x) m = MatMulInteger(k, q, z, zero) f = Cast<to = 1>(m)
            both = Mul(scale, s) r = Mul(f, both) y = Add(r, t)""",
            ["q", "zero", "s"],
        ),
        (
            """k = Identity(shape)
            y = If(flag) <then_branch = a () => (float[?,?] p) { p = Reshape(x, k) },
                          else_branch = b () => (float[?,?] r) { r = Add(x, w) }>""",
            ["w"],
        ),
        (
            """k = If(flag) <then_branch = a () => (int64[2] p) { p = Identity(shape) },
                             else_branch = b () => (int64[2] r) { r = Concat<axis = 0>(rest, first) }>
            y = Reshape(x, k)""",
            [],
        ),
        ("y = my.f(x, shape, w)", ["w"]),
    ],
)
def test_which_constants_are_parameters(body, parameters):
    model = parse(
        f"""g (float[N,2] x, float[1] length, bool flag) => (y) <{CONSTANTS}> {{ {body} }}
        <domain: "my", opset_import: ["" : 18]> f (p, to, b) => (r) {{ a = Add(p, b) r = Reshape(a, to) }}""",
        '"" : 18, "my" : 1',
    )
    assert sorted(value.name for value in whole(model).parameters) == sorted(parameters)


def test_a_weight_scale_is_a_parameter_even_when_cut_from_its_quantiser():
    model = parse(
        "g (float[2] x) => (float y) <float s = {0.5}> { k, a, z = DynamicQuantizeLinear(x) y = Mul(a, s) }"
    )
    (use,) = encapsulate(model, ShapeAnalysis(model), [[model.graph[1]]])
    assert [value.name for value in use.parameters] == ["s"]


def layers(scalars):
    """One use for each pair of scalars, of `x * a + b`; their answers are checked."""
    constants = ", ".join(f"float a{i} = {{{a}}}, float b{i} = {{{b}}}" for i, (a, b) in enumerate(scalars))
    body = " ".join(f"m{i} = Mul(v{i}, a{i}) v{i + 1} = Add(m{i}, b{i})" for i in range(len(scalars)))
    model = parse(f"g (float[2] v0) => (float[2] v{len(scalars)}) <{constants}> {{ {body} }}")
    nodes = list(model.graph)
    uses = encapsulate(model, ShapeAnalysis(model), list(zip(nodes[::2], nodes[1::2], strict=True)))
    assert_same_answers(model, uses, {"v0": np.array([1, 2], np.float32)})
    return uses


def test_scalars_that_differ_all_round_are_parameters():
    uses = layers([(2, 7), (3, 7), (4, 7)])
    assert len({use.shard for use in uses}) == 1
    assert [[value.name for value in use.parameters] for use in uses] == [["a0"], ["a1"], ["a2"]]


def test_one_odd_scalar_leaves_the_other_uses_their_shard():
    usual = layers([(2, 7)] * 3)[0].shard
    assert usual.parameters == ()
    assert [use.shard == usual for use in layers([(2, 7), (2, 8), (2, 7)])] == [True, False, True]


def test_all_the_odd_ones_share_a_shard():
    uses = layers([(2, 7)] * 4 + [(2, 8), (2, 9), (2, 10)])
    assert len({use.shard for use in uses}) == 2


def test_a_tie_bakes_nothing():
    assert [len(use.parameters) for use in layers([(2, 7), (2, 8), (3, 7), (3, 8)])] == [2] * 4
