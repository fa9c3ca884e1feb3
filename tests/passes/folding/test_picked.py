import random

import numpy as np
import onnx
import pytest

from passes.folding import fold_shapes
from passes.folding.picked import compute_only_picked
from passes.shapes import bind_dims
from tests.passes.shapes.oracle import parse, random_feeds, session, to_proto

INPUTS = "float[n, m, 4] x, float[4, 4] w, float[4] b, float[n, 1, m, m] mask, float[1, k, 1] other"
CONSTANTS = """int64 first = {0}, int64 second = {1}, int64 last = {-1}, int64[1] end = {-1}, int64[1] middle = {1},
    int64[4] heads = {0, 0, 2, 2}, int64[3] joined = {0, 0, 4}, int64[3] crossed = {0, 4, -1}"""
ATTENTION = """{x}q = MatMul({x}, w)  {x}h = Reshape({x}q, heads)  {x}t = Transpose<perm = [0, 2, 1, 3]>({x}h)
    {x}k = MatMul({x}, w)  {x}g = Reshape({x}k, heads)  {x}u = Transpose<perm = [0, 2, 3, 1]>({x}g)
    {x}v = Transpose<perm = [0, 2, 1, 3]>({x}g)  {x}s = MatMul({x}t, {x}u)  {x}m = Add({x}s, mask)
    {x}p = Softmax({x}m)  {x}a = MatMul({x}p, {x}v)  {x}b = Transpose<perm = [0, 2, 1, 3]>({x}a)
    {y} = Reshape({x}b, joined)"""
WITHIN_A_TOKEN = (
    "{y} = MatMul({x}, w)",
    "{y} = Add({x}, b)",
    "{y} = Mul({earlier}, {x})",
    "{y} = Tanh({x})",
    "{y} = Softmax({x})",
    "{y} = LayerNormalization({x}, b, b)",
    "{x}r = ReduceMean({x}, end)  {y} = Sub({x}, {x}r)",
)
ACROSS_TOKENS = (
    "{y} = Softmax<axis = 1>({x})",
    "{y} = LayerNormalization<axis = 1>({x}, b, b)",
    "{x}r = ReduceMax({x}, middle)  {y} = Sub({x}, {x}r)",
    "{x}r = ReduceSum({x})  {y} = Add({x}, {x}r)",
    "{y} = CumSum({x}, second)",
    "{x}r = Reshape({x}, crossed)  {y} = Transpose<perm = [0, 2, 1]>({x}r)",
    "{x}t = Transpose<perm = [0, 2, 1]>({x})  {x}s = MatMul({x}t, {x})  {y} = MatMul({x}, {x}s)",
)
PICKS = (
    "y = Gather<axis = 1>({x}, first)",
    "y = Gather<axis = -2>({x}, last)",
    "y = Gather<axis = 0>({x}, second)",
    "y = Gather<axis = 2>({x}, second)",
    "p = Gather<axis = 1>({x}, last)  q = Gather<axis = 1>({earlier}, second)  y = Add(p, q)",
)


def picked(body, outputs="float[?, ?] y", **dims):
    """Returns the shape of each product's result, once the answers have been compared."""
    model = parse(f"g ({INPUTS}) => ({outputs}) <{CONSTANTS}> {{ {body} }}")
    bind_dims(model, dims)
    runs = [random_feeds(model, {"n": 3, "m": m, "k": k}, m) for m, k in ((2, 2), (5, 1))]
    before = session(to_proto(model))
    shapes = fold_shapes(model)
    compute_only_picked(model, shapes)
    shapes = fold_shapes(model, shapes)
    onnx.checker.check_model(to_proto(model))
    after = session(to_proto(model))
    for feeds in runs:
        for actual, wanted in zip(after.run(None, feeds), before.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3, strict=True, err_msg=body)
    products = (node.outputs[0] for node in model.graph if node.op_type == "MatMul")
    return [" ".join(map(str, shapes.shape(value))) for value in products]


@pytest.mark.parametrize("seed", range(150))
def test_the_answer_stays(seed):
    draw, names, lines = random.Random(seed), ["x"], []
    for number in range(draw.randint(2, 7)):
        step = draw.choice((*WITHIN_A_TOKEN * 3, *ACROSS_TOKENS, ATTENTION, ATTENTION))
        lines.append(step.format(x=names[-1], earlier=draw.choice(names), y=f"v{number}_"))
        names.append(f"v{number}_")
    lines.append(draw.choice(PICKS).format(x=names[-1], earlier=draw.choice(names)))
    picked("\n".join(lines), **draw.choice([{}, {"n": 3, "m": 5, "k": 1}]))


def test_the_last_attention_has_one_query_and_all_its_keys():
    body = ATTENTION.format(x="x", y="a") + " o = MatMul(a, w)  y = Gather<axis = 1>(o, first)"
    assert picked(body) == ["n 1 4", "n m 4", "n 2 1 m", "n 2 1 2", "n 1 4"]


@pytest.mark.parametrize("step", WITHIN_A_TOKEN)
def test_a_pick_passes_what_stays_within_a_token(step):
    body = f"a = MatMul(x, w)  {step.format(x='a', earlier='x', y='o')}  y = Gather<axis = 1>(o, last)"
    assert picked(body)[0] == "n 1 4"


@pytest.mark.parametrize("step", [*ACROSS_TOKENS, "{y} = Add({x}, other)"])
def test_it_stops_where_tokens_mix_or_a_dim_may_stretch(step):
    body = f"a = MatMul(x, w)  {step.format(x='a', y='o')}  y = Gather<axis = 1>(o, last)"
    assert picked(body)[0] == "n m 4"


def test_two_picks_share_their_products():
    body = "a = MatMul(x, w)  p = Gather<axis = 1>(a, last)  q = Gather<axis = 1>(a, first)  y = Sub(p, q)"
    assert picked(body) == ["n 2 4"]


def test_an_output_stays_whole():
    body = "a = MatMul(x, w)  o = MatMul(a, w)  y = Gather<axis = 1>(o, first)"
    assert picked(body, "float[?, ?] y, float[?, ?, ?] a") == ["n m 4", "n 1 4"]


def test_an_attention_whose_queries_are_needed_whole_is_not_parted_by_a_gather():
    body = ATTENTION.format(x="x", y="a") + " o = MatMul(a, w)  y = Gather<axis = 1>(o, first)"
    assert picked(body, "float[?, ?] y, float[?, ?, ?] xq")[2:] == ["n 2 m m", "n 2 m 2", "n 1 4"]
