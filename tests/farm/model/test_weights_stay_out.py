"""No weight reaches a key or an entry, however small it is and however the file stores it."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_attribute, make_node, make_sparse_tensor, make_tensor
from onnx.numpy_helper import from_array

from farm.cache.entry_format import decode
from tests.harness.building import parse

GRAPH = """
    g (float[8] x, bool c, int64[8] i) => (float[8] y, int64[8] j, float[8] z) {
        a = Add(x, small)
        b = Mul(a, single)
        half_wide = Cast<to = 1>(half)
        listed_half = Cast<to = 1>(long_half)
        picked = ReduceMax(listed_half)
        bytes_wide = DequantizeLinear(bytes, scale, zero)
        bias_wide = DequantizeLinear(bias, bias_scale)
        double_wide = Cast<to = 1>(double)
        inner = local.Shift<by = float[8] {0, 0, 0, 0, 0, 0, 0, 0}>(b)
        d = Sum(inner, half_wide, picked, bytes_wide, bias_wide, double_wide, node, floats, sparse)
        y = If(c) <then_branch = t () => (float[8] p) { p = Add(d, in_body) },
                   else_branch = e () => (float[8] q) { q = Neg(d) }>
        j = Add(i, integers)
        z = Sub(x, outside)
    }
    <domain: "local", opset_import: ["" : 18]>
    Shift<by>(x) => (y) {
        given = Constant<value: tensor = @by>()
        y = Sum(x, given, own)
    }"""
FEEDS = {"x": np.arange(8, dtype=np.float32), "c": np.array(True), "i": np.arange(8)}


def typed(array, name=""):
    return make_tensor(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array)


def fine_tune(seed):
    rng, weights = np.random.default_rng(seed), []

    def drawn(shape=8, dtype=np.float32, high=1):
        weights.append(np.asarray(rng.uniform(0.1 * high, high, shape)).astype(dtype))
        return weights[-1]

    model = parse(GRAPH, local=1)
    graph, call, branch = model.graph, model.graph.node[8], model.graph.node[10].attribute[0].g
    raw = {"small": drawn(), "single": drawn(1), "outside": drawn(), "bias_scale": drawn((), high=1e-6)}
    listed = {
        "half": drawn(dtype=np.float16),
        "long_half": drawn(2000, np.float16, high=1 + seed),
        "bytes": drawn(dtype=np.int8, high=127),
        "scale": drawn((), high=0.01),
        "zero": drawn((), np.int8, high=127),
        "bias": drawn(dtype=np.int32, high=10**6),
        "double": drawn(dtype=np.float64),
        "integers": drawn(dtype=np.int64, high=10**12),
    }
    graph.initializer.extend(from_array(array, name) for name, array in raw.items())
    graph.initializer.extend(typed(array, name) for name, array in listed.items())
    places = from_array(np.sort(rng.choice(8, 2 + seed, replace=False)))
    graph.sparse_initializer.append(make_sparse_tensor(from_array(drawn(2 + seed), "sparse"), places, [8]))
    branch.initializer.append(from_array(drawn(), "in_body"))
    call.attribute[0].CopyFrom(make_attribute("by", from_array(drawn())))
    model.functions[0].node.insert(0, make_node("Constant", [], ["own"], value=typed(drawn())))
    graph.node.insert(0, make_node("Constant", [], ["node"], value=from_array(drawn())))
    graph.node.insert(0, make_node("Constant", [], ["floats"], value_floats=drawn().tolist()))
    return model, weights


def entries(lab):
    return {file.name: decode(file.read_bytes(), file.name) for file in lab.cache.glob("entries/*/*")}


def assert_absent(lab, weights):
    stored = b"".join(entry.payload for entry in entries(lab).values())
    assert stored
    assert [array for array in weights if array.nbytes >= 4 and array.tobytes()[:8] in stored] == []


def is_planned(built):
    return "load_graph" in built.report.pass_times


def test_a_fine_tune_adds_nothing_to_the_cache_and_is_not_planned_again(lab):
    model, weights = fine_tune(0)
    lab.build(model, opt_out="Sub").assert_agrees(FEEDS)
    assert_absent(lab, weights)
    before = entries(lab)
    built = lab.build(fine_tune(1)[0], opt_out="Sub")
    built.assert_agrees(FEEDS)
    assert not is_planned(built)
    assert entries(lab).keys() == before.keys()


def gated(*gates, shift=0.25, end=4):
    """Layers with a learnt scalar each, a scalar that they share, and a Slice whose end decides a shape."""
    held = ", ".join(f"float g{n} = {{{gate}}}" for n, gate in enumerate(gates))
    layers = "\n".join(
        f"[gate{n}] a{n} = Mul(x{n}, g{n})\n [shift{n}] x{n + 1} = Add(a{n}, shift)"
        for n in range(len(gates))
    )
    return f"""
        g (float[8] x0) => (float[?] y)
        <{held}, float shift = {{{shift}}}, int64[1] start = {{0}}, int64[1] end = {{{end}}}> {{
            {layers}
            y = Slice(x{len(gates)}, start, end)
        }}"""


def test_a_plan_rests_on_the_constants_in_its_code_and_on_no_others(lab):
    def planned(*gates, **constants):
        built = lab.build(
            gated(*gates, **constants), scopes={f"layer{n}": f"*{n}" for n in range(3)}, opt_out="Slice"
        )
        built.assert_agrees({"x0": FEEDS["x"] / 8})
        return is_planned(built)

    assert planned(0.713, 1.377, 1.931)
    assert_absent(lab, np.float32([[0.713], [1.377], [1.931]]))
    assert not planned(0.3, 0.4, 0.6)
    assert planned(0.3, 0.4, 0.6, end=5)
    assert planned(0.3, 0.4, 0.6, shift=0.75)
    assert planned(0.5, 0.5, 0.5)
    assert not planned(0.5, 0.5, 0.5)
    assert not planned(0.9, 0.8, 0.7, end=5)


@pytest.mark.parametrize("kind", ["computed from a weight", "in an attribute"])
def test_a_plan_that_holds_weights_is_not_cached(lab, kind):
    w = np.float32([0.713, -1.377])
    if kind == "in an attribute":
        node = f"y = ai.onnx.ml.Scaler<offset = [0.0, 0.0], scale = [{w[0]}, {w[1]}]>(x)"
    else:
        node = f"w = Constant<value = float[2] {{{w[0]}, {w[1]}}}>()\n v = Abs(w)\n y = Add(x, v)"
    built = lab.build(parse(f"g (float[2] x) => (float[2] y) {{ {node} }}", ai_onnx_ml=3), opt_out="*")
    built.assert_agrees({"x": w})
    assert not any(w[:1].tobytes() in entry.payload for entry in entries(lab).values())


@pytest.mark.parametrize(
    "nodes",
    [
        'names = Constant<value = string[2] {"Aldous", "Beatrix"}>() y = Gather(names, j)',
        'names = Constant<value_strings = ["Aldous", "Beatrix"]>() y = Gather(names, j)',
        'y = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1], values_strings = ["Aldous", "Beatrix"]>(j)',
    ],
)
def test_a_table_of_strings_is_not_cached(lab, nodes):
    built = lab.build(parse(f"g (int64[1] i) => (string[1] y) {{ j = Neg(i) {nodes} }}", ai_onnx_ml=3))
    built.assert_agrees({"i": np.array([-1])})
    assert built.warnings == []
    assert not any(b"Beatrix" in entry.payload for entry in entries(lab).values())
    assert is_planned(lab.build(built.model))
