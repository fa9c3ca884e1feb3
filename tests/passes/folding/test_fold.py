import cProfile
import random

import numpy as np
import onnx_ir as ir
import pytest

from passes.folding import fold_shapes
from passes.graph.edges import canonical_order
from passes.shapes import ShapeError, bind_dims
from tests.passes.shapes.oracle import check_folding, named, parse, random_feeds

INDICES = (
    "int64[1] zero = {0}, int64[1] one = {1}, int64[1] minus = {-1}, int64[1] far = {9223372036854775807}"
)


def fold(text, opset=18, sizes=((1, 1), (2, 3), (3, 1)), **dims):
    """Folds, checks the numbers, and returns the model."""
    model = parse(text.replace("INDICES", INDICES), opset)
    bind_dims(model, dims)
    check_folding(model, [random_feeds(model, {"n": n, "m": m}, seed=n) for n, m in sizes])
    return model


def ops(model):
    return [node.op_type for node in model.graph]


def contents(value):
    return value.const_value.numpy().tolist()


def structure(model):
    """The graph without its names."""
    numbers = {value: index for index, value in enumerate(model.graph.inputs)}
    lines = []
    for node in canonical_order(model.graph):
        inputs = [contents(v) if v.is_initializer() else f"%{numbers[v]}" for v in node.inputs]
        lines.append((node.op_type, {name: a.value for name, a in node.attributes.items()}, inputs))
        numbers.update((value, len(numbers)) for value in node.outputs)
    return lines


HEADS = """g (float[n, m, 6] x) => (float[?, ?, ?, ?] y) <INDICES> {
    shape = Shape <end = 2> (x)
    rest = Constant <value_ints = [2, -1]> ()
    target = Concat <axis = 0> (shape, rest)
    y = Reshape (x, target) }"""


def test_bound_shape_arithmetic_becomes_one_constant():
    model = fold(HEADS, n=2, m=5)
    assert ops(model) == ["Reshape"]
    assert [contents(value) for value in model.graph.initializers.values()] == [[2, 5, 2, 3]]


def test_dims_that_stay_in_place_are_copied():
    assert structure(fold(HEADS)) == [("Reshape", {}, ["%0", [0, 0, 2, 3]])]


def test_minus_one_is_never_put_beside_a_dim_that_may_be_zero():
    text = """g (float[n, m, 2] x) => (float[?, ?] y) <int64[1] two = {2}> {
        rows = Shape <end = 1> (x)
        columns = Shape <start = 1, end = 2> (x)
        wide = Mul (two, columns)
        target = Concat <axis = 0> (rows, wide)
        y = Reshape <allowzero = 1> (x, target) }"""
    assert "Shape" in ops(fold(text, sizes=[(0, 3), (3, 0), (2, 2)]))
    assert structure(fold(text, sizes=[(3, 0), (3, 2)], n=3)) == [("Reshape", {}, ["%0", [3, -1]])]


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Identity (x)",
        "t, mask = Dropout (x)",
        "t = Cast <to = 1> (x)",
        "t = CastLike (x, x)",
        "s = Shape (x) t = Reshape (x, s)",
        "s = Shape (x) t = Expand (x, s)",
        "t = Slice (x, zero, far)",
        "t = Transpose <perm = [0, 1]> (x)",
        "none = Slice (x, zero, zero) t = Concat <axis = 0> (none, x, none)",
    ],
)
def test_no_ops_go(nodes):
    model = fold(f"g (float[n, m] x) => (float[n, m] y) <INDICES> {{ {nodes} y = Neg (t) }}")
    assert ops(model) == ["Neg"]
    assert not model.graph.initializers


@pytest.mark.parametrize(
    "nodes",
    [
        "start = Neg (far) t = Slice (x, minus, start, zero, minus)",
        "t = Transpose <perm = [1, 0]> (x)",
        "t = Slice (x, zero, one)",
        "u, mask = Dropout (x) t = Where (mask, u, x)",
    ],
)
def test_what_only_looks_like_a_no_op_stays(nodes):
    model = fold(f"g (float[n, n] x) => (float[?, ?] y) <INDICES> {{ {nodes} y = Neg (t) }}")
    assert named(model, "t").producer().graph is model.graph


def test_cast_like_no_longer_reads_its_example():
    model = fold("g (float[n] x, int64[n] i) => (float[n] y) { t = Neg (x) y = CastLike (i, t) }")
    assert structure(model) == [("Cast", {"to": 1}, ["%1"])]


def test_outputs_keep_their_names():
    model = fold("""g (float[2] x)
            => (float[2] x, float[2] a, float[2] b, float[2] c, float[2] c, int64[1] s, float k) {
        a = Identity (x)
        t = Neg (x)
        b = Identity (t)
        c = Cast <to = 1> (t)
        s = Shape (x)
        k = Constant <value_float = 2.0> () }""")
    assert sorted(ops(model)) == ["Identity"] * 4 + ["Neg"]


def test_floats_of_shapes_fold_and_weights_do_not():
    model = fold("""g (float[n, 3] x) => (float[n, 3] y) <float[3] w = {1, 2, 3}, float one = {1}> {
        s = Shape <start = 1> (x)
        f = Cast <to = 1> (s)
        root = Sqrt (f)
        scale = Div (one, root)
        t = Mul (x, scale)
        shifted = Add (w, one)
        y = Mul (t, shifted) }""")
    assert ops(model) == ["Mul", "Add", "Mul"]
    assert contents(named(model, "t").producer().inputs[1]) == [np.float32(1) / np.sqrt(np.float32(3))]


def test_the_sign_of_zero_is_kept():
    fold("""g (float[n] x) => (float[n] y, float[n] z) <float plus = {0.0}> {
        minus = Neg (plus)  up = Reciprocal (plus)  down = Reciprocal (minus)
        y = Mul (x, up)  z = Mul (x, down) }""")


def test_resize_scales_become_one_constant():
    model = fold("""g (float[n, m] x) => (float[?, ?] y) <float[1] a = {1}, float[1] b = {2}> {
        scales = Concat <axis = 0> (a, b)
        y = Resize (x, , scales) }""")
    assert ops(model) == ["Resize"]


def test_a_default_is_neither_folded_nor_dropped():
    model = fold("""g (float[n] x, int64[1] w, int64[1] idle) => (int64[1] y)
            <int64[1] w = {5}, int64[1] idle = {5}> {
        y = Neg (w) }""")
    assert ops(model) == ["Neg"]
    assert list(model.graph.initializers) == ["w", "idle"]


def test_initializers_of_ir_version_3_are_constants():
    model = parse(
        "g (float[6] x, int64[2] s) => (float[2, 3] y) <int64[2] s = {2, -1}> { y = Reshape (x, s) }", 8
    )
    model.ir_version = 3
    check_folding(model, [{"x": np.arange(6, dtype=np.float32)}])
    assert structure(model) == [("Reshape", {}, ["%0", [2, 3]])]


def test_a_large_constant_is_lifted_unread():
    model = parse("g (float[100] x) => (float[100] y) { w = Constant <value_float = 0.0> () y = Add (x, w) }")
    weight = ir.ExternalTensor("absent.bin", 0, 400, ir.DataType.FLOAT, shape=ir.Shape([100]), name="w")
    model.graph[0].attributes.clear()
    model.graph[0].attributes.add(ir.AttrTensor("value", weight))
    fold_shapes(model)
    assert ops(model) == ["Add"]
    assert model.graph.initializers["w"].const_value is weight


BRANCHES = """g (float[n, m] x) => (float[n, m] y, float[n, m] z) <INDICES> {
    rows = Shape <end = 1> (x)
    single = Equal (rows, one)
    y = If (single) <
        then_branch = t () => (float[n, m] p) <float w = {3}> {
            p = If (single) <then_branch = tt () => (float[n, m] r) { r = Mul (x, w) },
                             else_branch = te () => (float[n, m] r) { r = Abs (x) }> },
        else_branch = e () => (float[n, m] p) { s = Shape (x) same = Reshape (x, s) p = Neg (same) }>
    z = If (single) <then_branch = t2 () => (float[n, m] p) <float w = {4}> { p = Add (y, w) },
                     else_branch = e2 () => (float[n, m] p) { p = Identity (x) }> }"""


def test_an_if_with_a_known_condition_is_inlined():
    assert ops(fold(BRANCHES, n=1)) == ["Mul", "Add"]
    assert ops(fold(BRANCHES, n=2)) == ["Neg", "Identity"]


def test_an_if_that_stays_is_folded_within():
    model = fold(BRANCHES)
    assert ops(model).count("If") == 2
    assert "Reshape" not in [node.op_type for node in model.graph.all_nodes()]


def test_a_loop_body_gets_its_own_constants():
    model = fold("""g (float[n, 6] x) => (float[?, ?, ?] y)
            <int64 trips = {2}, bool yes = {1}, int64[1] minus = {-1}> {
        width = Shape <start = 1> (x)
        y = Loop (trips, yes) <body = body (int64 i, bool go) => (bool more, float[?, ?] out) {
            more = Identity (go)
            target = Concat <axis = 0> (width, minus)
            out = Reshape (x, target) }> }""")
    assert ops(model) == ["Loop"]
    assert [node.op_type for node in model.graph[0].attributes["body"].value] == [
        "Identity",
        "Constant",
        "Reshape",
    ]


def layers(count, n="n", m="m"):
    """The first layer measures its input, and all of them use that."""
    nodes = (
        "shape = Shape (v0) a = Gather (shape, zero) b = Gather (shape, one) c = Add (b, a) d = Add (c, b)"
    )
    for i in range(count):
        nodes += f"""
        wide{i} = Concat <axis = 0> (a, d)
        flat{i} = Reshape (v{i}, minus)
        back{i} = Reshape (flat{i}, shape)
        sum{i} = ReduceSum (back{i}, one)
        e{i} = Expand (sum{i}, wide{i})
        v{i + 1} = Slice (e{i}, zero, b, one)"""
    return f"g (float[{n}, {m}] v0) => (float[?, ?] v{count}) <INDICES> {{ {nodes} }}"


@pytest.mark.parametrize("opset", [13, 18])
def test_all_layers_become_equal_and_share_no_sizes(opset):
    one, three = (fold(layers(count), opset) for count in (1, 3))
    assert [line[:2] for line in structure(three)] == [line[:2] for line in structure(one)] * 3
    for node in three.graph:
        if node.op_type == "Shape":
            reached, ends = [node], set()
            while reached:
                for user in reached.pop().successors():
                    (ends.add if user.op_type in ("Reshape", "Expand", "Slice") else reached.append)(user)
            assert len(ends) == 1


def test_the_result_is_blind_to_names_and_node_order_and_is_final():
    model = fold(layers(2))
    expected = structure(model)
    assert structure(fold(layers(2, n="m", m="n"))) == expected
    shuffled = parse(layers(2).replace("INDICES", INDICES))
    nodes = list(shuffled.graph)
    random.Random(0).shuffle(nodes)
    shuffled.graph.remove(nodes)
    shuffled.graph.extend(nodes)
    for again in (shuffled, model):
        fold_shapes(again)
        assert structure(again) == expected
    check_folding(shuffled, [random_feeds(shuffled, {"n": 2, "m": 3})])


def test_dims_that_cannot_fit_are_an_error():
    with pytest.raises(ShapeError, match="Add"):
        fold_shapes(parse("g (float[2] x, float[3] w) => (float[3] y) { y = Add (x, w) }"))


def test_a_convolution_shows_that_a_length_is_large_enough_for_divisions_to_round_down():
    model = fold(
        """g (float[1, 1, n] x) => (float[?, ?] y) <INDICES, float[1, 1, 3] w = {1, 2, 3},
            int64[1] two = {2}, int64[1] three = {3}> {
        a = Conv <strides = [2]> (x, w)  b = Conv <strides = [2]> (a, w)  c = Conv <strides = [2]> (b, w)
        n0 = Shape <start = 2> (x)
        s1 = Sub (n0, three)  d1 = Div (s1, two)  n1 = Add (d1, one)
        s2 = Sub (n1, three)  d2 = Div (s2, two)  n2 = Add (d2, one)
        s3 = Sub (n2, three)  d3 = Div (s3, two)  n3 = Add (d3, one)
        target = Concat <axis = 0> (n3, one)
        y = Reshape (c, target) }""",
        sizes=((15, 0), (16, 0), (40, 0)),
    )
    assert ops(model) == ["Conv", "Conv", "Conv", "Reshape"]


def test_a_slice_of_one_is_stretched_once_to_the_operands_that_it_meets():
    model = fold("""g (float[n, m] x) => (float[n, m] y) <INDICES> {
        last = Slice (x, minus, far) other = Neg (x) y = Sum (x, last, other) }""")
    stretched = model.graph.outputs[0].producer().inputs[1].producer()
    assert stretched.op_type == "Gather"
    assert ops(model).count("Gather") == 1


def test_a_wide_sum_is_folded_in_linear_time():
    def calls(width):
        model = parse(f"g (float[n] x) => (float[n] y) {{ y = Sum ({', '.join(['x'] * width)}) }}", 18)
        with cProfile.Profile() as profile:
            fold_shapes(model)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 15 * calls(100)


@pytest.mark.parametrize(("pads", "left"), [("0, 0", ["Neg"]), ("1, -1", ["Pad", "Neg"])])
def test_a_pad_goes_only_if_it_adds_and_removes_nothing(pads, left):
    assert (
        ops(fold(f"g (float[4] x) => (float[4] y) <int64[2] p = {{{pads}}}> {{ a = Pad(x, p) y = Neg(a) }}"))
        == left
    )


@pytest.mark.parametrize(("step", "left"), [(1, ["Less", "Cast", "Sub"]), (2, ["Less", "Sub", "Where"])])
def test_the_last_step_of_a_floor_division_has_no_sides(step, left):
    text = f"""g (int64[n] q) => (int64[n] y) <int64 one = {{1}}, int64 step = {{{step}}}> {{
        c = Less(q, one)  lower = Sub(q, step)  y = Where(c, lower, q)
    }}"""
    assert ops(fold(text)) == left
