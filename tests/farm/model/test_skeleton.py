import numpy as np
import onnx
import onnx_ir as ir
import pytest

from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm.planning.prepare import load_graph
from farm_runtime.errors import UsageError
from passes.graph.edges import constant_of
from passes.runner import PassRunner
from tests.building import parse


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
    assert graph.initializers["small"].const_value.numpy().tolist() == [2]
    assert not read
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array)
    assert read == {0, 1, 2}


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
