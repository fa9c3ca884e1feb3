import numpy as np
import onnx_ir as ir
import pytest

from farm.verifying.padding import zeroed
from farm_runtime.bundle.padding import Axes
from farm_runtime.engines.reference import Reference
from farm_runtime.errors import UsageError
from tests.harness.building import parse
from workers.planning.preparing.padding import zero_padding
from workers.planning.protocol.given import JobBrief

USUAL, POOLED = Axes(batch=0, tokens=(1,)), Axes(batch=0, tokens=())
FLAT = "<int64[1] flat = {-1}>"


def padding_of(text):
    model = ir.from_proto(parse(text, com_example=1))
    return zero_padding(model, JobBrief(name="job", padding="m")), model


@pytest.mark.parametrize("dims", ["b, s", "rows, tokens", "?, ?"])
def test_axes_are_found_whatever_their_names(dims):
    padding, _ = padding_of(
        f"""g (float[b, s] x, float[{dims}] m, float[b, t] other, float[1, s] places)
        => (float[p, q] y, float[b, s] z) {{ k = Mul(x, m)  y = Add(k, places)  z = Relu(other) }}"""
    )
    assert padding.inputs == {
        "x": USUAL,
        "m": USUAL,
        "other": POOLED,
        "places": Axes(batch=None, tokens=(1,)),
    }
    assert padding.outputs == {"y": USUAL, "z": POOLED} and padding.splits


def test_declared_dims_stand_in_for_an_op_with_no_rule():
    padding, _ = padding_of(
        "g (float[b, s] x, float[b, s] m) => (float[b, s, 4] y) { y = com.example.Op(x, m) }"
    )
    assert padding.outputs == {"y": USUAL}


def test_rows_stay_together_for_an_output_of_them_all():
    padding, _ = padding_of(
        "g (float[b, s] x, float[b, s] m) => (float[1, 1] y) { k = Mul(x, m)  y = ReduceSum(k) }"
    )
    assert padding.trims and not padding.splits


def test_zeros_replace_even_a_nan_in_outputs_of_any_layout_and_type():
    text = """g (float[b, s] x, float[b, s] m) => (float[s, b] y, bool[b, s] z, int64[b, s] n) {
        k = Div(x, m)  y = Transpose(k)  z = Equal(x, x)  n = Cast<to = 7>(z) }"""
    padding, model = padding_of(text)
    feeds = {"x": np.float32([[1, 2, 0], [4, 0, 6]]), "m": np.float32([[1, 1, 0], [2, 0, 0]])}
    real = [[1, 1, 0], [1, 0, 0]]
    expected = [[[1, 2], [2, 0], [0, 0]], real, real]
    assert [
        each.tolist() for each in Reference(ir.to_proto(model).SerializeToString()).run(feeds)
    ] == expected
    plain = dict(zip("yzn", Reference(parse(text).SerializeToString()).run(feeds), strict=True))
    assert [each.tolist() for each in zeroed(padding, plain, feeds).values()] == expected


REFUSED = {
    "g (float[b, s] x, float[b] m) => (float[b, s] y) { y = Relu(x) }": "a number for each token of each row",
    "g (float[b, 8] x, float[b, 8] m) => (float[b, 8] y) { y = Mul(x, m) }": "only a length of 8",
    "g (float[b, s] x, float[b, t] m) => (float[b, s] y) { y = Relu(x) }": "no other input is known to be as long",
    f"g (float[b, s] x, float[b, s] m) => (float[?] y) {FLAT} {{ y = Reshape(x, flat) }}": r'"y" is \[b\*s\]',
    "g (float[b, s] x, float[b, s] m) => (int64[2, ?] y) { y = NonZero(x) }": 'shape of output "y" cannot be told',
    "g (float[b, s] x, float[b, s] m) => (float[b, b] y) { t = Transpose(m)  y = MatMul(x, t) }": r"is \[b, b\]",
    "g (float[b, s] x, float[b, s] m) => (float[s, s] y) { t = Transpose(m)  y = MatMul(t, x) }": "no axis for",
    "g (float[b, s] x, float[b, p] past, float[b, t] m) => (float[b, t] y)"
    " { c = Concat<axis = 1>(past, x)  y = Mul(c, m) }": "cannot be cut into rows and tokens",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=REFUSED.values())
def test_what_cannot_work_is_refused(text, message):
    with pytest.raises(UsageError, match=f'job "job" cannot use "m" as its padding: .*{message}'):
        padding_of(text)
