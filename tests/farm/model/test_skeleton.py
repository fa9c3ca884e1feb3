import numpy as np
import onnx
import onnx_ir as ir
import pytest

from farm.model import storage
from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm_runtime.errors import UsageError
from passes.graph.edges import constant_of
from passes.runner import PassRunner
from tests.harness.building import parse
from workers.planning.loading.load import load_graph


def model_with(seed, *, raw=True):
    """A weight as an initializer, in a Constant node, and inside a branch; and one small constant."""
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(100, np.float32) for _ in range(3)]
    listed = [", ".join(map(str, array)) for array in arrays]
    model = parse(f"""
        g (float[100] x, bool c) => (float[100] y) <float[100] w = {{{listed[0]}}}, float[1] small = {{2}}> {{
            k = Constant<value = float[100] {{{listed[1]}}}>()
            s = Sum(x, w, k, small)
            y = If(c) <then_branch = t () => (float[100] a) <float[100] v = {{{listed[2]}}}> {{ a = Add(s, v) }},
                       else_branch = e () => (float[100] b) {{ b = Neg(s) }}>
        }}""")
    for tensor in onnx.external_data_helper._get_all_tensors(model) if raw else ():
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    return model, arrays


def skeleton_of(model, path, **saving):
    onnx.save(model, path, **saving)
    return read_skeleton(Source.find(str(path)))


EXTERNAL = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
WAYS = {
    "raw": (True, {}),
    "typed": (False, {}),
    "one file": (True, EXTERNAL),
    "many files": (True, {**EXTERNAL, "all_tensors_to_one_file": False}),
}


@pytest.mark.parametrize("way", WAYS)
def test_weights_are_found_however_they_are_stored(tmp_path, way):
    raw, saving = WAYS[way]
    model, arrays = model_with(0, raw=raw)
    loaded, read = load_graph(skeleton_of(model, tmp_path / "m.onnx", **saving), PassRunner())
    graph = loaded.graph
    branch = graph[-1].attributes["then_branch"].value
    tensors = [
        constant_of(value)
        for value in (graph.initializers["w"], graph[0].outputs[0], branch.initializers["v"])
    ]
    assert all(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    assert not read.reads.has_weights
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array)
    assert graph.initializers["small"].const_value.numpy().tolist() == [2]
    assert read.reads.has_weights


NUMERIC_TYPES = sorted(
    {*onnx.TensorProto.DataType.values()} - {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}
)


def holding(tensor):
    model = parse("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    model.graph.initializer.append(tensor)
    return model


@pytest.mark.parametrize("count", [1, 7, 5001])
@pytest.mark.parametrize("dtype", NUMERIC_TYPES, ids=onnx.TensorProto.DataType.Name)
def test_a_typed_field_gives_what_raw_data_would(tmp_path, monkeypatch, dtype, count):
    monkeypatch.setattr(storage, "_CHUNK", 999)
    kind, rng = ir.DataType(dtype), np.random.default_rng(dtype)
    if kind.is_integer() and kind.bitwidth >= 8:
        array = np.frombuffer(rng.bytes(count * kind.bitwidth // 8), kind.numpy())
    else:
        array = rng.uniform(0.1 if dtype == 24 else -1.9 * kind.name.startswith(("I", "F")), 1.9, count)
        array = (array > 1 if kind == ir.DataType.BOOL else array).astype(kind.numpy())
    typed = onnx.helper.make_tensor("w", dtype, [count], array)
    raw = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(typed), "w")
    assert not typed.raw_data
    skeletons = [skeleton_of(holding(each), tmp_path / f"{n}.onnx") for n, each in enumerate((typed, raw))]
    assert skeletons[0].digest == skeletons[1].digest
    assert [storage.content_of(each.weights[0]) for each in skeletons] == [raw.raw_data] * 2


@pytest.mark.parametrize("held", [{"raw_data": b"\xff"}, {"int32_data": [255]}])
def test_the_bits_beside_a_six_bit_float_are_ignored_as_by_onnx(tmp_path, held):
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT6E2M3, dims=[1], **held)
    assert storage.content_of(skeleton_of(holding(tensor), tmp_path / "m.onnx").weights[0]) == b"\x3f"


@pytest.mark.parametrize("count", [4, 4000])
@pytest.mark.parametrize("more", [-1, 1])
def test_a_typed_field_with_too_few_or_too_many_numbers_is_refused(tmp_path, count, more):
    tensor = onnx.TensorProto(name="w", data_type=10, dims=[count], int32_data=[15360] * (count + more))
    with pytest.raises(UsageError, match="damaged"):
        storage.content_of(skeleton_of(holding(tensor), tmp_path / "m.onnx").weights[0])


@pytest.mark.parametrize("indices", [[5, 1], [[1, 2], [0, 1]], [6, 1], [[0, 3], [0, 1]], [-1, 1], [1]])
def test_a_sparse_tensor_is_made_dense_if_its_indices_fit(tmp_path, monkeypatch, indices):
    monkeypatch.setattr(storage, "_CHUNK", 4)
    parts = (onnx.numpy_helper.from_array(each, "w") for each in (np.float32([7, 8]), np.int64(indices)))
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    if indices in ([5, 1], [[1, 2], [0, 1]]):
        loaded, _ = load_graph(skeleton_of(model, tmp_path / "m.onnx"), PassRunner())
        assert loaded.graph.initializers["w"].const_value.numpy().tolist() == [[0, 8, 0], [0, 0, 7]]
    else:
        with pytest.raises(UsageError, match="do not fit"):
            skeleton_of(model, tmp_path / "m.onnx")


@pytest.mark.parametrize(("count", "stored"), [(3, 20), (900, 3608), (0, 0), (0, None)])
def test_external_data_of_length_0_is_as_long_as_its_shape(tmp_path, count, stored):
    tensor = onnx.TensorProto(name="w", data_type=1, dims=[count], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": "data", "offset": "8", "length": "0"}.items():
        tensor.external_data.add(key=key, value=value)
    content = np.random.default_rng(0).bytes(stored or 0)
    if stored is not None:
        (tmp_path / "data").write_bytes(content)
    (tmp_path / "m.onnx").write_bytes(holding(tensor).SerializeToString())
    loaded, _ = load_graph(read_skeleton(Source.find(str(tmp_path / "m.onnx"))), PassRunner())
    assert loaded.graph.initializers["w"].const_value.numpy().tobytes() == content[8:]


def test_fine_tunes_have_one_skeleton_and_an_edit_has_another(tmp_path):
    first, second = (skeleton_of(model_with(seed)[0], tmp_path / f"{seed}.onnx") for seed in (0, 1))
    assert first.digest == second.digest
    edited = model_with(0)[0]
    edited.graph.node[1].op_type = "Max"
    assert skeleton_of(edited, tmp_path / "edited.onnx").digest != first.digest


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    whole = model_with(0)[0].SerializeToString()
    path = tmp_path / "cut.onnx"
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"cut\.onnx: not an ONNX model"):
            load_graph(read_skeleton(Source.find(str(path))), PassRunner())


def test_a_weight_shorter_than_its_shape_is_refused(tmp_path):
    model = model_with(0)[0]
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(UsageError, match="needs 400 bytes and has 4"):
        skeleton_of(model, tmp_path / "m.onnx")


def test_external_data_is_not_read_through_a_link_out_of_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    skeleton_of(model_with(0)[0], folder / "m.onnx", **EXTERNAL, location="data")
    (folder / "data").rename(tmp_path / "elsewhere")
    (folder / "data").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UsageError, match="outside the model's folder"):
        read_skeleton(Source.find(str(folder / "m.onnx")))


@pytest.mark.parametrize("place", ["sparse initializer", "sparse value", "tensors", "function's default"])
def test_no_tensor_anywhere_reads_outside_the_folder(tmp_path, place):
    (tmp_path / "secret").write_bytes(b"1234")
    tensor = onnx.TensorProto(name="t", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../secret")
    sparse = onnx.helper.make_sparse_tensor(tensor, onnx.numpy_helper.from_array(np.array([0])), [1])
    model = model_with(0)[0]
    if place == "sparse initializer":
        model.graph.sparse_initializer.append(sparse)
    elif place == "function's default":
        model.functions.add().attribute_proto.append(onnx.helper.make_attribute("a", tensor))
    else:
        held = sparse if place == "sparse value" else [tensor]
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["k"], held=held))
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="outside the model's folder"):
        read_skeleton(Source.find(str(path)))


@pytest.mark.parametrize("way", WAYS)
def test_the_short_cuts_change_nothing_even_in_a_damaged_file(tmp_path, monkeypatch, way):
    raw, saving = WAYS[way]
    model, path = model_with(0, raw=raw)[0], tmp_path / "m.onnx"
    model.graph.initializer[0].metadata_props.add(key="made", value="here")
    for length in (1, 130, 9000, 20000):
        model.graph.node.add(op_type="Neg", input=["x"], output=[f"n{length}"], doc_string="." * length)
    skeleton_of(model, path, **saving)
    sound, rng = path.read_bytes(), np.random.default_rng(0)
    near_structure = [
        at for at in range(len(sound)) if {8, 10, 16, 66, 106} & {*sound[max(at - 2, 0) : at + 1]}
    ]

    def read():
        try:
            found = read_skeleton(Source.find(str(path)))
        except UsageError:
            return None
        return found.graph, found.header, found.weights

    for at in [None, *rng.choice(near_structure, 150)]:
        path.write_bytes(sound if at is None else sound[:at] + bytes([rng.integers(256)]) + sound[at + 1 :])
        with monkeypatch.context() as patch:
            patch.setattr("farm.model.usual_tensors.UsualTensors.read", lambda *_: None)
            patch.setattr("farm.model.lifting.past_short_fields", lambda _data, _tag, start, _end: (start, 0))
            expected = read()
        assert read() == expected
