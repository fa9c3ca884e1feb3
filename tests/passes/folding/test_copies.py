import pytest

from passes.folding import fold_shapes
from passes.folding.copies import copy_for_readers
from tests.passes.shapes.oracle import parse

WEIGHTS = "<float[2, 2] w = {1, 2, 3, 4}, int64[2] shape = {2, 2}>"


def ops_after(body):
    model = parse(f"g (float[2, 2] x, int64[2] i) => (float[2, 2] y) {WEIGHTS} {{ {body} }}", 18)
    has_changed = copy_for_readers(model)
    fold_shapes(model)
    assert not copy_for_readers(model)
    return has_changed, " ".join(node.op_type for node in model.graph)


def test_each_product_prepares_a_shared_weight_for_itself():
    body = "t = Transpose(w)  n = Neg(t)  a = MatMul(x, n)  y = MatMul(a, n)"
    assert ops_after(body) == (True, "Transpose Neg Transpose Neg MatMul MatMul")


def test_each_gather_broadcasts_its_own_indices():
    body = "e = Expand(i, shape)  a = GatherElements(x, e)  y = GatherElements(a, e)"
    assert ops_after(body) == (True, "Expand Expand GatherElements GatherElements")


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(w)  y = MatMul(x, t)",
        "t = Transpose(w)  a = Add(x, t)  y = Add(a, t)",
        "t = Transpose(x)  a = MatMul(x, t)  y = MatMul(a, t)",
        "t = RandomNormalLike(w)  a = MatMul(x, t)  y = MatMul(a, t)",
    ],
)
def test_nothing_else_is_copied(body):
    assert not ops_after(body)[0]
