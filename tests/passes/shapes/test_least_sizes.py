import pytest

from passes.folding import fold_shapes
from passes.needs.agreements import limits
from tests.passes.shapes.oracle import parse

WEIGHTS = (
    "float[1, 1, 3] w = {1, 2, 3}, int64[1] zero = {0}, int64[1] two = {2}, "
    "int64[1] minus = {-1}, int64[1] middle = {2000}, int64[3] all = {1, 1, 4000}"
)
POOL = "MaxPool<kernel_shape = [3], strides = [2]>"


def folded(body):
    """The result's length, and the input's lengths below 3,000 that the analysis does not speak for."""
    model = parse(f"g (float[1, 1, n] x) => (float[?, ?, ?] y) <{WEIGHTS}> {{ {body} }}", 18)
    shapes = fold_shapes(model)
    gaps = [each.left - each.right for each in limits(shapes)]
    refused = [n for n in range(3000) if any(gap.evaluate({"n": n}) for gap in gaps)]
    return str(shapes.shape(model.graph.outputs[0])[2]), refused


def test_each_convolution_shows_that_the_pool_before_it_fits():
    body = f"a = {POOL}(x)  b = Conv(a, w)  c = {POOL}(b)  d = Conv(c, w)  e = {POOL}(d)  y = Conv(e, w)"
    assert folded(body) == ("((n + 5)//8) - 5", [])


def test_a_convolution_shows_that_its_result_has_a_last_element_to_drop():
    body = "a = Conv<strides = [4]>(x, w)  b = Conv<pads = [1, 1]>(a, w)  y = Slice(b, zero, minus, two)"
    assert folded(body) == ("((n + 1)//4) - 1", [])


@pytest.mark.parametrize(("pools", "refused"), [(1, []), (4, list(range(31)))])
def test_pools_are_taken_to_fit_only_where_their_sizes_would_be_lost(pools, refused):
    body = " ".join(f"v{at + 1} = {POOL}(v{at})" for at in range(pools))
    length, found = folded(f"v0 = Neg(x) {body} y = Neg(v{pools})")
    assert "u" not in length and found == refused


def test_a_window_around_the_middle_of_a_table_does_not_wrap():
    body = """long = ConstantOfShape(all)  n = Shape<start = 2>(x)
        first = Sub(middle, n)  last = Add(middle, n)  y = Slice(long, first, last, two)"""
    assert folded(body)[1] == list(range(2001, 3000))
