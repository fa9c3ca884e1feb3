"""Sizes at which a count or an offset overflows. A large batch repeats a few items, whose answers are known."""

import re
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto

from tests.workers.iree_backend.kernels.cases import Cases
from tests.workers.iree_backend.kernels.compiled import expected_of, lowered
from workers.check.compare import difference

ITEMS = 7
BATCH = {0: "batch"}


def assert_repeats(cases, batch, **how):
    code, expected = lowered(cases.model(), **how), expected_of(cases.model(), cases.feeds)
    order = np.arange(batch) % ITEMS
    feeds = {name: array[order] for name, array in cases.feeds.items()}
    actual = code.call(feeds, {name: array.dtype for name, array in expected.items()})
    for name, label in zip(cases.outputs, cases.labels, strict=True):
        assert (found := difference(actual[name], expected[name][order])) is None, f"{label}: {found}"
    return code


def items(c, *shape, **options):
    return c.input((ITEMS, *shape), dynamic=BATCH, **options)


def windows(c):
    x = c.op("Conv", items(c, 2, 2, 2), c.array((3, 2, 1, 1)))
    c.output(c.op("Conv", x, c.array((3, 1, 3, 3)), group=3, pads=[1] * 4))
    c.output(c.op("MaxPool", x, kernel_shape=[1, 2]), c.op("GlobalAveragePool", x))


def attention(c):
    q, k, v = items(c, 1, 2, 4), items(c, 1, 4, 3), items(c, 1, 3, 4)
    c.output(c.op("MatMul", c.op("Softmax", c.op("MatMul", q, k)), v))


def decoder(c):
    new, past = [items(c, 1, 8) for _ in range(3)], [items(c, 1, 2, 8) for _ in range(2)]
    operands = *new, *past, items(c, dtype=np.int32, values=[2] * ITEMS), c.weight(3, np.int32)
    settings = {"domain": "com.microsoft", "num_heads": 1, "kv_num_heads": 1}
    c.output(*c.op("GroupQueryAttention", *operands, results=3, **settings))


@pytest.mark.parametrize("family", [windows, attention, decoder])
def test_a_grid_past_16_bits(family):
    family(c := Cases(0))
    assert assert_repeats(c, 70_000).families


@pytest.mark.parametrize(("family", "depth", "columns"), [("window", 1, 2), ("product", 2, 3)])
def test_more_groups_than_16_bits_count(family, depth, columns):
    c, groups = Cases(0), 66_000
    x, weights = items(c, depth * groups, 1), c.array((columns * groups, depth, 1))
    c.output(c.op("Conv", x, weights, group=groups))
    assert family in assert_repeats(c, ITEMS).families


def test_an_odd_number_of_shares_covers_a_longer_grid():
    windows(c := Cases(0))
    with mock.patch("workers.iree_backend.kernels.routine.MOST_SHARES", 5):
        code = assert_repeats(c, 40)
    assert re.search(r"arith\.constant 5 : index", code.mlir)


def test_irees_own_code_on_a_grid_past_16_bits():
    c = Cases(0)
    windows(c)
    attention(c)
    assert not assert_repeats(c, 70_000, kernels=False).families


# Each of these makes at least 256 KiB of a small item, and then something small of that.


def image(c, channels=64):
    return c.op("Conv", items(c, 1, 32, 32), c.array((channels, 1, 1, 1)))


def summary(c, x, channels=64):
    c.output(c.op("Conv", x, c.array((2, channels, 1, 1)), strides=[3, 3]))


def tokens(c):
    return c.op("MatMul", items(c, 256, 2), c.array((2, 256)))


def digest(c, x):
    c.output(c.op("MatMul", x, c.array((256, 2))))


def large_windows(c):
    x = c.op("Conv", image(c), c.array((64, 1, 3, 3)), group=64, pads=[1] * 4)
    summary(c, c.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))


def large_winograd(c):
    """Its points are four times as many as its pixels."""
    x = c.op("Conv", items(c, 1, 16, 32), c.array((32, 1, 1, 1)))
    summary(c, c.op("Conv", x, c.array((32, 32, 3, 3)) / 9, pads=[1] * 4), 32)


def large_transposed(c):
    summary(c, c.op("ConvTranspose", items(c, 1, 16, 16), c.array((1, 64, 3, 3)), strides=[2, 2]))


def large_join(c):
    summary(c, c.op("Concat", image(c, 24), image(c, 40), axis=1))


def large_rows(c):
    digest(c, c.op("Softmax", c.op("LayerNormalization", tokens(c), c.array(256)), axis=1))


def large_attention(c):
    x = c.op("Reshape", tokens(c), [0, 64, 16, 64])
    weights = c.op("Softmax", c.op("Div", c.op("MatMul", x, c.op("Transpose", x, perm=[0, 1, 3, 2])), 64.0))
    digest(c, c.op("Reshape", c.op("MatMul", weights, x), [0, 256, 256]))


def large_codes(c):
    operands = c.weight(c.array((2, 8, 16), np.uint8)), c.array((2, 8)) / 99
    c.output(c.op("MatMulNBits", tokens(c), *operands, domain="com.microsoft", K=256, N=2, block_size=32))


def large_integers(c):
    x = c.op("MatMulInteger", items(c, 256, 4, dtype=np.uint8), c.weight(c.array((4, 256), np.int8)))
    digest(c, c.op("Mul", c.op("Cast", x, to=TensorProto.FLOAT), 1e-4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        *(large_windows, large_winograd, large_transposed, large_join),
        *(large_rows, large_attention, large_codes, large_integers),
    ],
)
def test_a_tensor_past_2_to_the_31_bytes(family):
    family(c := Cases(0))
    assert assert_repeats(c, 2**13 + 100).families


@pytest.mark.slow
def test_irees_own_code_on_a_tensor_past_2_to_the_31_bytes():
    large_rows(c := Cases(0))
    assert not assert_repeats(c, 2**13 + 100, kernels=False).families


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "ReduceMax", "ArgMax", "Slice"])
def test_irees_own_code_on_more_than_2_to_the_31_elements(op):
    c, side = Cases(0), 512
    x = items(c, side, side, dtype=np.uint8)

    def places(*shape):
        return c.random.integers(0, side, shape)

    y = {
        "Gather": lambda: c.op(op, x, c.weight(places(3)), axis=1),
        "GatherElements": lambda: c.op(
            op, x, items(c, side, 2, dtype=np.int64, values=places(ITEMS, side, 2)), axis=2
        ),
        "ReduceMax": lambda: c.op(op, x, [2]),
        "ArgMax": lambda: c.op(op, x, axis=2),
        "Slice": lambda: c.op(op, c.op("Transpose", x, perm=[0, 2, 1]), [5], [side], [1], [200]),
    }[op]()
    c.output(y)
    assert_repeats(c, 2**13 + 100, kernels=False)
