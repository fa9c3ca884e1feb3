import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from passes.graph.edges import GraphError
from passes.shapes import Facts, ShapeAnalysis
from passes.shards import encapsulate
from tests.passes.clustering.cutting import (
    assert_same_answers,
    mark,
    name_of,
    parse,
    random_model,
    scrambled,
    uses_of,
    whole,
)

X = np.array([-1, 2], np.float32)
LOCAL = '"" : 18, "secret" : 1'

BASE = """g (float[N,4] a, float[N,4] b) => (float[?,?] y)
    <float[4] w = {1, 2, 3, 4}, float two = {2}, float shift = {0.0}, int64[1] axes = {1}> {
    d = Sub(a, b)
    l = LeakyRelu<alpha = 0.0>(d)
    m = Mul(l, w)
    p = Pow(m, two)
    s = Add(p, shift)
    u, v = Split<num_outputs = 2, axis = 1>(s)
    q = Div(u, v)
    c = Clip(q, two)
    y = CumSum(c, axes)
}"""


def each_node(model):
    return encapsulate(model, ShapeAnalysis(model), [[node] for node in model.graph])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Sub(a, b)", "Add(a, b)"),
        ("Sub(a, b)", "Sub(a, a)"),
        ("Mul(l, w)", "Mul(w, l)"),
        ("Mul(l, w)", "Mul(d, w)"),
        ("Div(u, v)", "Div(v, u)"),
        ("alpha = 0.0", "alpha = 0.5"),
        ("alpha = 0.0", "alpha = -0.0"),
        ("<alpha = 0.0>", ""),
        ("Clip(q, two)", 'Clip(q, "", two)'),
        ("two = {2}", "two = {3}"),
        ("shift = {0.0}", "shift = {-0.0}"),
        ("axes = {1}", "axes = {0}"),
        ("int64[1] axes", "int32[1] axes"),
        ("float[4] w", "float[1,4] w"),
        ("float[N,4] b", "float[M,4] b"),
        ("float[N,4] b", "float[1,4] b"),
        ("float", "double"),
        ("(float[?,?] y)", "(float[?,?] y, float[?,?] q)"),
    ],
)
def test_any_change_to_the_computation_changes_the_digest(old, new):
    assert whole(parse(BASE.replace(old, new))).shard.digest != whole(parse(BASE)).shard.digest


def test_only_the_opsets_in_use_count():
    digest = whole(parse(BASE)).shard.digest
    assert whole(parse(BASE, '"" : 19')).shard.digest != digest
    assert whole(parse(BASE, '"" : 18, "com.microsoft" : 1')).shard.digest == digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{1, 2, 3, 4}", "{5, 6, 7, 8}"),
        ("num_outputs = 2, axis = 1", "axis = 1, num_outputs = 2"),
        ("Clip(q, two)", 'Clip(q, two, "")'),
        ("c = Clip(q, two)", "own = Constant<value_float = 2.0>() c = Clip(q, own)"),
        ("m = Mul(l, w)", "own = Constant<value = float[4] {0, 0, 0, 0}>() m = Mul(l, own)"),
        ("N,", "rows,"),
    ],
)
def test_how_a_file_says_it_changes_no_digest(old, new):
    assert old in BASE
    assert whole(parse(BASE.replace(old, new))).shard == whole(parse(BASE)).shard


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_keeps_its_digest_when_scrambled_and_loses_it_when_edited(seed):
    model = random_model(seed, 25)
    digest = whole(model).shard.digest
    assert whole(scrambled(model, seed)).shard.digest == digest
    rng = random.Random(seed)
    swaps = {"Relu": "Neg", "Neg": "Tanh", "Tanh": "Relu", "Add": "Max", "Max": "Sub", "Sub": "Add"}
    node = rng.choice([node for node in model.graph.all_nodes() if node.op_type in swaps])
    node.op_type = swaps[node.op_type]
    assert whole(model).shard.digest != digest


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "body",
    [
        "p = Relu(a) q = Relu(b) r = Neg(a) s = Neg(b)",
        "p = Sub(a, b) q = Sub(b, a) r = Abs(a) s = Abs(a)",
        "p = Pow(a, two) q = Pow(a, three) r = Pow(b, two) s = Pow(b, three)",
    ],
)
def test_outputs_that_look_alike_are_ordered_by_structure(body, seed):
    outputs = ", ".join(f"float[2] {name}" for name in "pqrs")
    model = parse(
        f"g (float[2] a, float[2] b) => ({outputs}) <float two = {{2}}, float three = {{3}}> {{{body}}}"
    )
    assert whole(scrambled(model, seed)).shard == whole(model).shard


def test_the_layout_of_a_shard():
    use = whole(parse(BASE))
    proto = onnx.load_from_string(use.shard.graph)
    onnx.checker.check_model(proto)
    assert [value.name for value in proto.graph.input] == ["x0", "x1", "p0"]
    assert [value.name for value in proto.graph.output] == ["y0"]
    assert [(n.name, n.op_type) for n in proto.graph.node] == [
        (f"n{i}", node.op_type) for i, node in enumerate(use.nodes)
    ]
    assert [[v.name for v in values] for values in (use.inputs, use.parameters, use.outputs)] == [
        ["a", "b"],
        ["w"],
        ["y"],
    ]
    assert use.shard.inputs == (Facts(1, ("s0", "4"), None),) * 2
    assert use.shard.parameters == (Facts(1, ("4",), None),)
    assert use.shard.outputs == (Facts(1, ("s0", "2"), None),)
    assert use.shard.nodes == 9


def test_equal_groups_share_one_shard_and_list_their_nodes_alike():
    model = parse(
        """g (float[2] x) => (float[2] y) {
        a = Relu(x) b = Neg(x) c = Sub(a, b) e = Neg(c) d = Relu(c) y = Sub(d, e) }"""
    )
    nodes = list(model.graph)
    first, second = encapsulate(model, ShapeAnalysis(model), [nodes[:3], nodes[:2:-1]])
    assert first.shard is second.shard
    assert [list(map(name_of, use.nodes)) for use in (first, second)] == [["a", "b", "c"], ["d", "e", "y"]]


def test_an_initializer_that_is_an_input_is_an_input():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    use = whole(model)
    assert ([value.name for value in use.inputs], use.parameters) == (["x", "w"], ())
    assert_same_answers(model, [use], {"x": X, "w": X})


def test_skipped_inputs_and_outputs_are_no_values():
    model = parse(
        """g (float[1,2] x) => (float[1,2] y, float[1,1] inv) <float[2] s = {1, 1}, float top = {0.5}> {
        n, "", inv = LayerNormalization(x, s) y = Clip(n, "", top) }"""
    )
    assert [len(use.outputs) for use in each_node(model)] == [2, 1]
    assert_same_answers(model, each_node(model), {"x": X[None]})


def test_odd_graph_outputs():
    model = parse(
        """g (float[2] x) => (float[2] x, float[2] y, float[2] y, float[2] k) {
        y = Neg(x) k = Constant<value = float[2] {1, 2}>() }"""
    )
    use = whole(model)
    assert (sorted(value.name for value in use.outputs), use.shard.nodes) == (["k", "y"], 1)
    assert_same_answers(model, [use], {"x": X})


NESTED = """g (float[N] x, bool c, int64 n) => (float[N] y) <float[2] outer = {10, 20}> {
    r = Relu(x)
    y = Loop(n, "", x) <body = step (int64 i, bool go, float[N] acc) => (bool on, float[N] next) {
        on = Identity(go)
        next = If(c) <
            then_branch = t () => (float[N] a) <float[2] own = {3, 4}> {
                m = Mul(acc, own) a = Add(m, outer) },
            else_branch = e () => (float[N] b) {
                k = Constant<value = float[2] {5, 6}>() h = Sub(r, k) b = Sub(h, acc) }>
    }>
}"""


@pytest.mark.parametrize("condition", [True, False])
def test_bodies_capture_values_and_give_up_their_weights(condition):
    model = parse(NESTED)
    relu, loop = each_node(model)
    assert relu.outputs[0] in loop.inputs
    assert sorted(value.name for value in loop.parameters) == ["k", "outer", "own"]
    assert_same_answers(model, [relu, loop], {"x": X, "c": np.array(condition), "n": np.array(2)})


def test_bodies_are_canonical_at_any_depth():
    shard = whole(parse(NESTED)).shard
    assert (
        whole(scrambled(parse(NESTED.replace("{3, 4}", "{0, 0}").replace("{5, 6}", "{1, 1}")), 0)).shard
        == shard
    )
    assert whole(parse(NESTED.replace("Sub(h, acc)", "Sub(acc, h)"))).shard.digest != shard.digest
    swapped = NESTED.replace("then_", "old_").replace("else_", "then_").replace("old_", "else_")
    assert whole(parse(swapped)).shard.digest != shard.digest


def calling(inner="secret_inner", attribute="secret_slope", op="Sub", default="0.25"):
    return parse(
        f"""g (float[2] x) => (float[2] y) <float[2] w = {{1, 2}}> {{
            a = secret.{inner}(x, w) y = secret.secret_outer<{attribute} = 0.5>(a) }}
        <domain: "secret", opset_import: [{LOCAL}]> secret_outer <{attribute}> (secret_p) => (secret_q) {{
            secret_q = secret.{inner}<{attribute}: float = @{attribute}>(secret_p, secret_p) }}
        <domain: "secret", opset_import: ["" : 18]> {inner} <{attribute}: float = {default}> (p, r) => (q) {{
            k = Constant<value_float = 3.0>() l = LeakyRelu<alpha: float = @{attribute}>(p)
            m = Mul(r, k) q = {op}(l, m) }}
        <domain: "secret", opset_import: ["" : 18]> secret_unused (p) => (q) {{ q = Neg(p) }}""",
        LOCAL,
    )


def test_calls_take_their_functions_along():
    model = calling()
    assert_same_answers(model, each_node(model), {"x": X})
    shard = whole(model).shard
    assert b"secret" not in shard.graph
    assert len(onnx.load_from_string(shard.graph).functions) == 2
    assert whole(calling(inner="other", attribute="other")).shard == shard
    assert whole(calling(op="Add")).shard.digest != shard.digest
    assert whole(calling(default="0.75")).shard.digest != shard.digest


def test_a_recursive_function_is_an_error():
    model = parse(
        f"""g (float[2] x) => (float[2] y) {{ y = secret.f(x) }}
        <domain: "secret", opset_import: [{LOCAL}]> f (p) => (q) {{ q = secret.f(p) }}""",
        LOCAL,
    )
    with pytest.raises(GraphError, match="calls itself"):
        whole(model)


@pytest.mark.parametrize(
    "body",
    [
        "s = SequenceConstruct(x, x) t = SequenceInsert(s, x) y = ConcatFromSequence<axis = 0>(t)",
        "o = Optional(x) y = OptionalGetElement(o)",
        "n = Cast<to = 7>(x) a = Abs(n) k = Compress(a, keep) e = Expand(x, k) y = Neg(e)",
        """s = Cast<to = 8>(x) k = Constant<value = string[1] {"7"}>() t = Concat<axis = 0>(s, k)
        y = Cast<to = 1>(t)""",
    ],
    ids=["sequence", "optional", "unknown rank", "string"],
)
def test_cuts_may_carry_any_kind_of_value(body):
    model = parse(f"g (float[2] x, bool[2] keep) => (y) {{ {body} }}")
    model.graph.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    uses = each_node(model)
    assert_same_answers(model, uses, {"x": X, "keep": np.array([True, True])})
    assert (None in uses[-1].shard.inputs) == ("Cast<to = 8>" not in body)


def test_weights_are_never_read(tmp_path):
    model = parse("g (float[999] x) => (float[999] y) <float[1] w = {0}> { y = Mul(x, w) }")
    weight = model.graph.initializers["w"]
    weight.shape = ir.Shape([999])
    weight.const_value = ir.ExternalTensor(
        "missing.data", 0, 4 * 999, ir.DataType.FLOAT, shape=weight.shape, name="w", base_dir=tmp_path
    )
    (cluster,) = mark(model)
    assert uses_of(model, [cluster])[0].parameters == (weight,)
