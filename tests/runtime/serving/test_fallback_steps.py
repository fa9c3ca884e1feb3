"""Steps that run on onnxruntime: their weights, and their lack of memory."""

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

import farm
from farm_runtime.engines.reference import Reference, lend
from tests.harness.building import parse

RANDOM = np.random.default_rng(0)


def test_large_weights_of_each_width_are_read_where_they_lie(lab):
    model = parse(
        """g (float[n,601] x, int64[n] at) => (product, halves, wide, bfloats) {
            product = MatMul(x, matrix)
            halves = Gather(half, at)  wide = Gather(long, at)
            rows = Gather(bfloat, at)  bfloats = Cast<to = 1>(rows)
        }""",
        21,
    )
    types = {"matrix": "f", "half": "f2", "long": "i8", "bfloat": ml_dtypes.bfloat16}
    for name, dtype in types.items():
        array = RANDOM.integers(-8, 8, (601, 301)).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    built = lab.build(model, opt_out=["MatMul", "Gather", "Cast"])
    assert not built.variant.shards
    built.assert_agrees({"x": RANDOM.standard_normal((2, 601), "f"), "at": np.array([600, 1])})


def test_a_lent_weight_whose_elements_share_bytes():
    array = RANDOM.integers(-8, 8, (601, 301)).astype(ml_dtypes.int4)
    model = parse("g (float scale) => (y) { y = DequantizeLinear(four, scale) }", 21)
    tensor = model.graph.initializer.add(name="four", data_type=onnx.TensorProto.INT4, dims=array.shape)
    lent = {"four": lend(tensor, np.frombuffer(onnx.numpy_helper.from_array(array).raw_data, np.uint8))}
    (y,) = Reference(model.SerializeToString(), lent=lent).run({"scale": np.array(2, "f")})
    np.testing.assert_array_equal(y, array.astype("f") * 2)


@pytest.mark.slow
def test_a_weight_of_more_than_2_gib(lab):
    rows, last = 550_000, np.arange(1024, dtype=np.float32)
    with (lab.folder / "table").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    model = parse("g (int64[n] at) => (float[n,1024] y) { y = Gather(table, at) }")
    table = model.graph.initializer.add(
        name="table", data_type=1, dims=[rows, 1024], data_location="EXTERNAL"
    )
    table.external_data.add(key="location", value="table")
    (lab.folder / "model.onnx").write_bytes(model.SerializeToString())
    session = farm.load(lab.build(lab.folder / "model.onnx", opt_out=["Gather"]).bundle)
    before = psutil.Process().memory_info().rss
    np.testing.assert_array_equal(session.run(None, {"at": np.array([-1, 0])})[0], [last, 0 * last])
    assert psutil.Process().memory_info().rss - before < 100 << 20


@pytest.mark.parametrize("opt_out", [["Add"], []], ids=["fallback", "compiled"])
def test_lack_of_memory_is_not_blamed_on_the_inputs(lab, opt_out):
    text = """g (float[a,1,1] x, float[1,b,1] y, float[1,1,c] z) => (float[a,b,c] all) {
        some = Add(x, y)  all = Add(some, z)
    }"""
    session = farm.load(lab.build(text, opt_out=opt_out).bundle)

    def call(*sizes):
        shapes = np.where(np.eye(3), sizes, 1)
        return session.run(
            None, {name: np.ones(shape, "f") for name, shape in zip("xyz", shapes, strict=True)}
        )

    with pytest.raises(farm.FarmError, match=r"ran out of memory|RESOURCE_EXHAUSTED") as caught:
        call(1 << 11, 1 << 11, 1 << 24)  # More than a process can address.
    assert not isinstance(caught.value, farm.UsageError)
    assert call(1, 2, 3)[0].tolist() == [[[3] * 3] * 2]
