"""Small graphs of the kinds that trip up graph tools."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import farm
from tests.harness.building import parse


def floats(*values):
    return np.array(values, np.float32)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_a_branch_reads_an_outer_weight_and_an_outer_value(lab):
    built = lab.build("""
        g (float[2] x, bool c) => (float[2] y) <float[2] w = {10, 20}> {
            r = Relu(x)
            y = If(c) <then_branch = t () => (float[2] a) { a = Add(r, w) },
                       else_branch = e () => (float[2] b) { b = Neg(r) }>
        }""")
    assert built.run(x=counting(2), c=np.array(True))[0].tolist() == [10, 21]
    assert built.run(x=counting(2), c=np.array(False))[0].tolist() == [0, -1]


def test_an_empty_name_is_a_skipped_input_or_output(lab):
    built = lab.build("""
        g (float[1,2] x) => (float[1,2] y, float[1,1] inv) <float[2] s = {1, 1}, float top = {0.5}> {
            n, "", inv = LayerNormalization(x, s)
            y = Clip(n, "", top)
        }""")
    y, inverse = built.run(x=counting(1, 2))
    np.testing.assert_allclose(y, [[-1, 0.5]], atol=1e-3)
    np.testing.assert_allclose(inverse, [[2]], atol=1e-3)


def test_an_input_is_an_output_and_an_output_is_listed_twice(lab):
    built = lab.build("g (float[2] x) => (float[2] x, float[2] y, float[2] y) { y = Neg(x) }")
    assert [array.tolist() for array in built.run(x=counting(2))] == [[0, 1], [0, -1], [0, -1]]


def test_outputs_that_no_node_computes(lab):
    built = lab.build("""
        g (float[2] x, float[3] unused) => (float[2] w, int64[1] n, float[2] same) <float[2] w = {3, 4}> {
            n = Shape(x)
            same = Identity(x)
        }""")
    results = built.run(x=counting(2), unused=counting(3))
    assert [array.tolist() for array in results] == [[3, 4], [2], [0, 1]]
    assert built.variant.fallback_nodes == 0


def test_an_initializer_that_is_an_input_is_only_a_default(lab):
    built = lab.build("""
        g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {
            d = Add(w, w)
            y = Add(x, d)
        }""")
    session = farm.load(built.bundle)
    assert session.run(None, {"x": counting(2), "w": floats(5, 5)})[0].tolist() == [10, 11]
    assert session.run(None, {"x": counting(2)})[0].tolist() == [2, 5]
    assert [port.name for port in session.get_inputs()] == ["x"]


def test_no_cluster_reaches_around_a_fallback(lab):
    built = lab.build("""
        g (float[2] x) => (float[2] y) {
            r = Relu(x)
            s = Cast<to = 8>(r)
            u = Cast<to = 1>(s)
            y = Add(r, u)
        }""")
    assert built.run(x=counting(2))[0].tolist() == [0, 2]
    assert (built.variant.clusters, built.fallback_ops) == (2, ["Cast", "Cast"])


def test_positive_and_negative_axes_together(lab):
    built = lab.build("""
        g (float[2,3,4] x) => (float[3] y) <int64[2] axes = {0, -1}> { y = ReduceMax<keepdims = 0>(x, axes) }""")
    assert built.run(x=counting(2, 3, 4))[0].tolist() == [15, 19, 23]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("floor", [0, 0, 0, 1, 1, 2, 2, 3]), ("ceil", [0, 1, 1, 2, 2, 3, 3, 3])],
)
def test_the_rounding_mode_of_nearest_resizing(lab, mode, expected):
    built = lab.build(f"""
        g (float[1,1,1,4] x) => (float[1,1,1,8] y) <float[4] scales = {{1, 1, 1, 2}}> {{
            y = Resize<mode = "nearest", coordinate_transformation_mode = "half_pixel",
                       nearest_mode = "{mode}">(x, "", scales)
        }}""")
    assert built.run(x=counting(1, 1, 1, 4))[0].ravel().tolist() == expected


def test_a_loop_with_a_captured_value(lab):
    built = lab.build("""
        g (float[2] x, int64 n) => (float[2] y, float[?,2] all) <bool go = {1}> {
            r = Exp(x)
            y, all = Loop(n, go, x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] u) {
                d = Identity(c)
                t = Add(s, r)
                u = Neg(t)
            }>
        }""")
    built.assert_agrees(*({"x": counting(2), "n": np.array(n)} for n in (1, 3, 7)))


def test_a_scan_with_a_captured_weight(lab):
    built = lab.build("""
        g (float[2] s, float[3,2] xs) => (float[2] y, float[3,2] ys) <float[2] w = {2, 3}> {
            y, ys = Scan(s, xs) <num_scan_inputs = 1, body = b (float[2] a, float[2] x) => (float[2] t, float[2] u) {
                m = Mul(x, w)
                t = Add(a, m)
                u = Identity(t)
            }>
        }""")
    built.assert_agrees({"s": floats(1, 2), "xs": counting(3, 2)})


def test_local_functions_are_inlined(lab):
    text = """
        g (float[3] x) => (float[3] y) { t = local.Scaled<by = 2.0>(x)  y = local.Scaled<by = 3.0>(t) }
        <domain: "local", opset_import: ["" : 18]>
        Scaled <by> (a) => (b) { k = Constant<value_float: float = @by>()  m = Mul(a, k)  b = Tanh(m) }"""
    built = lab.build(parse(text, local=1))
    built.assert_agrees({"x": counting(3) / 9})
    assert (built.variant.nodes, built.fallback_ops) == (4, [])


def test_dynamic_dims_may_broadcast(lab):
    built = lab.build("g (float[N,3] a, float[M,3] b) => (float[?,3] y) { s = Add(a, b)  y = Relu(s) }")
    sizes = [(1, 4), (4, 1), (5, 5), (1, 1), (0, 1)]
    built.assert_agrees(*({"a": counting(n, 3), "b": counting(m, 3) * 10} for n, m in sizes))
    with pytest.raises(farm.InputError, match=r"2 and 3|3 and 2"):
        built.run(a=counting(2, 3), b=counting(3, 3))


def test_dynamic_dims_that_merge_beside_static_ones(lab):
    built = lab.build("""
        g (float[B,S,3,4] x) => (float[?,12] y) <int64[2] rows = {-1, 12}> { r = Reshape(x, rows)  y = Relu(r) }""")
    built.assert_agrees({"x": counting(2, 5, 3, 4)})
    assert (built.variant.clusters, built.fallback_ops) == (1, [])


def test_shapes_that_depend_on_data(lab):
    built = lab.build("""
        g (float[N] x) => (float[1,?] y) {
            r = Relu(x)
            at = NonZero(r)
            picked = Gather(r, at)
            y = Sqrt(picked)
        }""")
    built.assert_agrees({"x": floats(4, -1, 9)}, {"x": floats(-1, -2)}, {"x": floats(1)}, {"x": floats()})


def test_empty_tensors_and_scalars(lab):
    built = lab.build("""
        g (float[0,3] e, float[2,3] x, float k) => (float[2,3] y, float[0,3] z, float s) {
            c = Concat<axis = 0>(e, x)
            y = Mul(c, k)
            z = Neg(e)
            s = ReduceSum<keepdims = 0>(y)
        }""")
    built.assert_agrees({"e": counting(0, 3), "x": counting(2, 3), "k": np.array(2, np.float32)})


def test_float16_intermediates_that_overflow(lab):
    built = lab.build("""
        g (float16[2,64] x) => (float16[2,64] y) {
            square = Mul(x, x)
            mean = ReduceMean(square)
            root = Sqrt(mean)
            y = Div(x, root)
        }""")
    built.assert_agrees({"x": (counting(2, 64) * 4).astype(np.float16)}, tolerance=5e-3)


def test_doubles_keep_their_precision(lab):
    built = lab.build(
        "g (double[2] x) => (double[2] y) <double[2] w = {1, 2}> { s = Add(x, w)  y = Sub(s, w) }"
    )
    built.assert_agrees({"x": np.array([1e-10, 3e-11])}, tolerance=1e-14)
    assert built.fallback_ops == []


def test_onnxruntime_s_own_ops(lab):
    text = """
        g (float[2,4] x) => (float[2,4] y) <float[4] b = {1, 2, 3, 4}> {
            t = Tanh(x)
            g = com.microsoft.BiasGelu(t, b)
            y = Neg(g)
        }"""
    built = lab.build(parse(text, com_microsoft=1))
    built.assert_agrees({"x": counting(2, 4) - 4})
    assert built.fallback_ops == []


def test_the_neighbours_of_other_domains_are_compiled(lab):
    text = """
        g (float[2,2] x) => (float[2,2] y) {
            t = Softmax(x)
            i = com.microsoft.Inverse(t)
            s = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(i)
            y = Neg(s)
        }"""
    built = lab.build(parse(text, 11, com_microsoft=1, ai_onnx_ml=1))
    built.assert_agrees({"x": floats([3, 0], [0, 2])})
    assert (built.variant.clusters, built.fallback_ops) == (2, ["Inverse", "Scaler"])


def test_a_classifier_whose_result_is_a_list_of_maps(lab):
    text = """
        g (float[N,2] x) => (int64[N] label, seq(map(int64, float)) odds) {
            t = Tanh(x)
            label, scores = ai.onnx.ml.LinearClassifier<coefficients = [1.0, 2.0, 3.0, -1.0],
                intercepts = [0.0, 1.0], classlabels_ints = [7, 9]>(t)
            odds = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(scores)
        }"""
    label, odds = lab.build(parse(text, 13, ai_onnx_ml=1)).run(x=floats([0, 0]))
    assert (label.tolist(), odds) == ([9], [{7: 0, 9: 1}])


def test_features_that_are_given_as_a_map(lab):
    text = """
        g (map(string, float) features) => (float[1,2] y) {
            row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["age", "size"]>(features)
            y = Neg(row)
        }"""
    built = lab.build(parse(text, 13, ai_onnx_ml=1))
    assert built.run(features={"size": 3.0, "age": 2.0})[0].tolist() == [[-2, -3]]


def test_a_model_that_cannot_be_upgraded(lab):
    nodes = "a = Affine<alpha = 2.0, beta = 1.0>(x)  s = Softmax<axis = 0>(a)  y = Tanh(s)"
    built = lab.build(parse(f"g (float[2,3] x) => (float[2,3] y) {{ {nodes} }}", 8))
    built.assert_agrees({"x": counting(2, 3)})


def test_strings_and_sequences(lab):
    built = lab.build("""
        g (string[2] s, float[4] x) => (string[3] t, float[2] y)
        <string[1] end = {"z"}, int64 one = {1}, int64 two = {2}> {
            t = Concat<axis = 0>(s, end)
            parts = SplitToSequence(x, two)
            last = SequenceAt(parts, one)
            y = Exp(last)
        }""")
    built.assert_agrees({"s": np.array(["a", "é"], object), "x": counting(4)})


def test_old_opsets_keep_their_meaning(lab):
    nodes = """
        u = Upsample<mode = "linear">(x, up)
        p = Pad<pads = [0,0,1,0,0,0,0,2], value = 1.5>(u)
        c = Clip<min = -3.0, max = 9.0>(p)
        s = Softmax<axis = 1>(c)
        h = Hardmax<axis = 2>(x)"""
    signature = "(float[1,2,4,5] x) => (float[?,?,?,?] s, float[1,2,4,5] h) <float[4] up = {1, 1, 1.5, 3}>"
    built = lab.build(parse(f"g {signature} {{ {nodes} }}", 9))
    built.assert_agrees({"x": np.sin(counting(1, 2, 4, 5)) * 10})
    assert built.fallback_ops == []


def test_a_refused_node_of_constants_is_computed_at_build_time(lab):
    built = lab.build("""
        g (float[2] x) => (float[2] y) <string[2] digits = {"1.5", "2"}> {
            w = Cast<to = 1>(digits)
            y = Mul(x, w)
        }""")
    assert built.run(x=floats(2, 3))[0].tolist() == [3, 6]
    assert (built.variant.nodes, built.fallback_ops) == (1, [])


def test_sparse_constants_at_any_depth(lab):
    model = parse("""
        g (float[2,2] x, bool c) => (float[2,2] y) {
            k = Constant()
            a = Add(x, k)
            b = Mul(a, w)
            y = If(c) <then_branch = t () => (float[2,2] p) { p = Add(b, inner) },
                       else_branch = e () => (float[2,2] q) { q = Neg(b) }>
        }""")

    def sparse(name, values, indices):
        parts = (numpy_helper.from_array(floats(*values), name), numpy_helper.from_array(np.array(indices)))
        return helper.make_sparse_tensor(*parts, [2, 2])

    constant, *_, branching = model.graph.node
    constant.attribute.append(helper.make_attribute("sparse_value", sparse("k", [1, 2], [0, 3])))
    model.graph.sparse_initializer.append(sparse("w", [2, 3], [[0, 0], [1, 1]]))
    branching.attribute[0].g.sparse_initializer.append(sparse("inner", [7], [1]))
    assert lab.build(model).run(x=counting(2, 2), c=np.array(True))[0].tolist() == [[2, 7], [0, 15]]


def test_floats_are_cast_to_the_upper_half_of_uint8(lab):
    built = lab.build("g (float[64] x) => (uint8[64] y) { y = Cast<to = 2>(x) }")
    assert built.run(x=counting(64) * 4)[0].tolist() == list(range(0, 256, 4))
    assert [shard.attempts for shard in built.variant.shards] == [()]
