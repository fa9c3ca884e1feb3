import numpy as np
import onnx
import pytest

from passes.graph.edges import GraphError
from passes.graph.inlining import inline_functions
from tests.passes.shapes.oracle import parse, session, to_proto

HEAD = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
X = np.array([-2, 3], np.float32)


def inlined(text, *feed_sets):
    model = parse(text.replace("FUNCTION", HEAD))
    expected = [session(to_proto(model)).run(None, feeds) for feeds in feed_sets]
    inline_functions(model)
    assert not model.functions
    onnx.checker.check_model(to_proto(model))
    for feeds, outputs in zip(feed_sets, expected, strict=True):
        np.testing.assert_equal(session(to_proto(model)).run(None, feeds), outputs)
    return model


def test_attributes_defaults_and_omitted_operands_reach_nested_calls_and_bodies():
    inlined(
        """g (float[2] x, bool c) => (float[2] y, float[2] z) <float low = {-0.25}> {
            y = local.Outer <slope = 0.5> (x, c, low)
            z = local.Outer (y, c) }
        FUNCTION Outer <slope: float = 0.25> (a, c, low) => (b) {
            b = If(c) <then_branch = t () => (float[2] x) { x = local.Inner <alpha: float = @slope> (a, low) },
                       else_branch = e () => (float[2] x) <float[2] w = {1, 2}> { x = Mul(a, w) }> }
        FUNCTION Inner <alpha> (a, low) => (b) { t = LeakyRelu <alpha: float = @alpha> (a) b = Clip(t, low) }""",
        *({"x": X, "c": np.array(taken)} for taken in (True, False)),
    )


def test_a_function_may_return_its_argument_or_one_value_twice():
    model = inlined(
        """g (float[2] x) => (float[2] p, float[2] q, float[2] r) { p, q, r = local.F(x) }
        FUNCTION F (a) => (a, b, b) { b = Neg(a) }"""
    )
    np.testing.assert_equal(session(to_proto(model)).run(["p", "q", "r"], {"x": X}), [X, -X, -X])


def test_a_calls_marks_reach_the_nodes_of_its_body():
    model = parse(f"g (float[2] x) => (float[2] y) {{ y = local.F(x) }} {HEAD} F (a) => (b) {{ b = Neg(a) }}")
    model.graph[0].metadata_props["farm.opt_out"] = "true"
    inline_functions(model)
    assert [dict(node.metadata_props) for node in model.graph] == [{"farm.opt_out": "true"}]


def test_a_deep_chain_of_calls_needs_no_recursion_and_a_cycle_is_refused():
    def chain(depth, last):
        links = " ".join(f"{HEAD} F{n} (a) => (b) {{ b = local.F{n + 1}(a) }}" for n in range(depth))
        end = f"{HEAD} F{depth} (a) => (b) {{ b = {last}(a) }}"
        return parse(f"g (float[2] x) => (float[2] y) {{ y = local.F0(x) }} {links} {end}")

    inline_functions(model := chain(2000, "Neg"))
    assert [(node.op_type, node.outputs[0].name) for node in model.graph] == [("Neg", "y")]
    with pytest.raises(GraphError, match="a function calls itself"):
        inline_functions(chain(2, "local.F0"))
