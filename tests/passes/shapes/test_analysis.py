import numpy as np
import onnx_ir as ir
import pytest

from benchmarks import graphs
from passes.shapes import Facts, ShapeAnalysis, ShapeError, Unknown, annotate, bind_dims
from tests.passes.shapes.oracle import named, parse, shape_of

FLOAT, INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT64)


def test_values_follow_shape_arithmetic():
    model = parse("""g (float[b, s, 6] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        shape = Shape (x)
        rows = Gather (shape, zero)
        columns = Gather (shape, one)
        count = Mul (columns, rows)
        rest = Constant <value_ints = [-1, 2]> ()
        target = Concat <axis = 0> (count, rest)
        y = Reshape (x, target) }""")
    analysis = ShapeAnalysis(model)
    assert [str(e) for e in analysis.value(named(model, "target"))] == ["b*s", "-1", "2"]
    assert shape_of(model, "y", analysis) == "b*s, 3, 2"
    assert analysis.dtype(named(model, "target")) == ir.DataType.INT64
    assert isinstance(analysis.value(named(model, "y")), Unknown)


def test_any_dim_name_is_one_symbol_with_a_name_of_its_own():
    model = parse("g (float[a, b, c, d, e, f, g] x, float[a] y) => (float[] z) { z = Neg (x) }")
    x, y = model.graph.inputs
    x.shape = ir.Shape(["batch size", "batch_size", "past + 1", "min", None, None, "größe"])
    y.shape = ir.Shape(["batch size"])
    assert shape_of(model, "z") == "batch_size_2, batch_size, past_plus_1, dim_min, x_dim4, x_dim5, größe"
    symbol = ShapeAnalysis(model).shape(y)[0].singleton()
    assert (symbol.name, symbol.source, symbol.kind, symbol.index) == ("batch_size_2", x, "shape", 0)


def test_stored_shapes_are_not_trusted():
    model = parse("g (float[n] x) => (float[7] y) <float[9, 9] t> { t = Neg (x) y = Neg (t) }")
    assert shape_of(model, "t") == shape_of(model, "y") == "n"


def test_an_op_that_nobody_knows_keeps_only_its_declared_dtype_and_rank():
    model = parse(
        "g (float[n] x) => (int32[7, n] y, float[] z) { y = local.Odd (x) t = local.Odd (x) z = Neg (t) }"
    )
    assert shape_of(model, "y") == "u0, u1"
    assert ShapeAnalysis(model).dtype(named(model, "y")) == ir.DataType.INT32
    assert "Odd" in shape_of(model, "z").reason


def test_an_initializer_that_is_an_input_is_only_a_default():
    model = parse("g (float[6] x, int64[2] s) => (float[] y) <int64[2] s = {2, 3}> { y = Reshape (x, s) }")
    assert shape_of(model, "y") == "u0, u1"


def test_a_large_constant_is_read_only_where_it_decides_a_shape():
    outputs = ", ".join(f"p{index}" for index in range(70))
    model = parse(f"""g (int64[140] x) => (int64[] y) <int64[1] sizes = {{0}}, int64[1] w = {{0}}> {{
        y = Add (x, w)
        {outputs} = Split (y, sizes) }}""")
    named(model, "sizes").const_value = ir.tensor(np.full(70, 2))
    named(model, "w").const_value = ir.ExternalTensor(
        "absent.bin", 0, 1120, ir.DataType.INT64, shape=ir.Shape([140]), name="w"
    )
    assert shape_of(model, "p69") == "2"


def test_a_sequence_is_no_tensor_but_its_elements_keep_their_dims():
    model = parse("""g (float[n, 4] x) => (float[] y) <int64 at = {0}> {
        s = SequenceConstruct (x, x)
        y = SequenceAt (s, at) }""")
    assert isinstance(ShapeAnalysis(model).dtype(named(model, "s")), Unknown)
    assert shape_of(model, "y") == "n, 4"


def test_equal_nodes_share_their_data_dependent_sizes_but_random_ones_do_not():
    model = parse("""g (float[n] x) => (int64[] a) {
        p = Relu (x)  a = NonZero (p)
        q = Relu (x)  same = Identity (q)  b = NonZero (same)
        c = NonZero (x)
        r = Bernoulli (x)  d = NonZero (r)
        s = Bernoulli (x)  e = NonZero (s) }""")
    analysis = ShapeAnalysis(model)
    assert [shape_of(model, name, analysis)[3:] for name in "abcde"] == ["u0", "u0", "u1", "u2", "u3"]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = Add (x, w)", "dims 3 and 4 do not broadcast"),
        ("y = MatMul (x, w)", "dims 3 and 2 must be equal"),
        ("y = Concat <axis = 0> (x, w)", "dims 3 and 4 must be equal"),
        ("y = Reshape (w, three)", r"8 elements cannot take the shape \[3\]"),
        ("y = Gather <axis = 1> (x, three)", "index 3 is out of range"),
        ("y = ArgMax <axis = 2> (x)", "axis 2 is out of range"),
    ],
)
def test_dims_that_cannot_fit_name_the_node(node, cause):
    model = parse(
        f"g (float[n, 3] x, float[2, 4] w) => (float[] y) <int64[1] three = {{3}}> {{ [bad] {node} }}"
    )
    with pytest.raises(ShapeError, match=f'node "bad": {cause}'):
        shape_of(model, "y")


def test_a_malformed_node_is_unknown_with_a_reason():
    model = parse("g (float[1, 4, 2, 2] x) => (float[] y) { y = DepthToSpace <blocksize = 0> (x) }")
    assert "malformed" in shape_of(model, "y").reason


def test_only_what_is_asked_for_is_inferred():
    model = parse("g (float[3] x, float[4] w) => (float[] y) { bad = Add (x, w) y = Neg (x) }")
    assert shape_of(model, "y") == "3"


def test_a_cycle_is_shown():
    model = parse("g (float[3] x) => (float[] y) { [p] t = Neg (x) [q] y = Abs (t) }")
    model.graph.node("p").replace_input_with(0, named(model, "y"))
    with pytest.raises(ShapeError, match=r'cycle: Abs node "q" -> Neg node "p" -> Abs node "q"'):
        shape_of(model, "y")


def test_new_nodes_need_no_reset_but_changed_inputs_do():
    model = parse("g (float[n, 2] x) => (float[] y) { y = Neg (x) }")
    analysis = ShapeAnalysis(model)
    assert shape_of(model, "y", analysis) == "n, 2"
    model.graph.append(ir.node("Transpose", [named(model, "y")], outputs=[ir.Value(name="z")]))
    assert shape_of(model, "z", analysis) == "2, n"
    bind_dims(model, {"n": 5})
    analysis.reset()
    assert shape_of(model, "z", analysis) == "2, 5"


def test_depth_needs_no_recursion():
    model = graphs.chain(5000)
    assert [str(dim) for dim in ShapeAnalysis(model).shape(model.graph.outputs[0])] == ["batch_size", "16"]


def test_an_expression_that_keeps_growing_becomes_a_symbol():
    steps = "".join(f"v{i + 1} = Concat <axis = 0> (v{i}, v{i})\n" for i in range(200))
    assert len(shape_of(parse(f"g (float[n] v0) => (float[] v200) {{ {steps} }}"), "v200")) < 30


def test_facts_are_blind_to_names():
    def facts(first, second):
        model = parse(f"""g (float[{first}] x, float[{second}] w) => (float[] y) {{
            y = Concat <axis = 0> (x, w, w)
            size = Shape (y)
            s = SequenceConstruct (x) }}""")
        *known, sequence = ShapeAnalysis(model).facts([named(model, name) for name in ("y", "size", "s")])
        assert isinstance(sequence, Unknown)
        return known

    assert (
        facts("a", "b")
        == facts("b", "a")
        == [Facts(FLOAT, ("s0 + 2*s1",)), Facts(INT64, ("1",), ("s0 + 2*s1",))]
    )


def test_given_facts_replace_the_declared_types():
    model = parse("g (float[9] x, int64[9] target) => (float[] y) { y = Reshape (x, target) }")
    x, target = model.graph.inputs
    given = {x: Facts(FLOAT, ("s0*s1", "4")), target: Facts(INT64, ("3",), ("s0", "s1", "-1"))}
    analysis = ShapeAnalysis(model, given)
    assert shape_of(model, "y", analysis) == "s0, s1, 4"
    symbol = analysis.shape(named(model, "y"))[1].singleton()
    assert (symbol.source, symbol.kind, symbol.index) == (target, "value", 1)


def test_bind_dims_binds_formulas_whose_parts_are_bound():
    model = parse("g (float[a] x) => (float[] y) { y = Neg (x) }")
    [x] = model.graph.inputs
    x.shape = ir.Shape(
        ["past", "past + 1", "past+new len", "past + other", "pasture", "past length", None, 3]
    )
    bind_dims(model, {"past": 4, "new len": 2})
    assert x.shape == ir.Shape([4, 5, 6, "past + other", "pasture", "past length", None, 3])


def test_annotate_writes_on_every_value():
    model = parse("""g (float[n, 2] x, bool c) => (float[9] y) {
        y = If (c) <then_branch = t () => (float[] p) { p = Concat <axis = 0> (x, x) },
                    else_branch = e () => (float[] q) { q = Neg (x) }> }""")
    annotate(model, ShapeAnalysis(model))
    shapes = {value.name: value.shape for node in model.graph.all_nodes() for value in node.outputs}
    assert shapes == {"y": ir.Shape(["u0", 2]), "p": ir.Shape(["2*n", 2]), "q": ir.Shape(["n", 2])}
