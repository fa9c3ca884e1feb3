import numpy as np
import onnx
import pytest

from farm.model.source import Source
from farm.verifying.yardstick import Yardstick
from tests.harness.building import parse

NESTED = """g (float[N] x, int64 turns, bool outer) => (float[N] y, float[?] z) <float zero = {0}, bool go = {1}> {
    [gate] y = If(outer) <
        then_branch = t () => (float[N] looped) {
            [repeat] looped = Loop(turns, go, x) <body = b (int64 i, bool on, float[N] state)
                => (bool more, float[N] next) {
                more = Identity(on)
                later = Cast<to = 9>(i)
                [first] next = If(later) <
                    then_branch = t () => (float[N] a) { a = Neg(state) },
                    else_branch = e () => (float[N] b) { b = Abs(state) }>
            }>
        },
        else_branch = e () => (float[N] same) { same = Identity(x) }>
    [each] z = Scan(x) <num_scan_inputs = 1, scan_output_axes = [0], body = b (float item) => (float out) {
        negative = Less(item, zero)
        [sign] out = If(negative) <
            then_branch = t () => (float c) { c = Neg(item) }, else_branch = e () => (float d) { d = Abs(item) }>
    }>
}"""


def yardstick(folder, model):
    onnx.save(model, folder / "model.onnx")
    return Yardstick(Source.find(str(folder / "model.onnx")), [value.name for value in model.graph.input])


@pytest.mark.parametrize("opset", [16, 18])
def test_it_tells_the_branches_that_a_run_took_at_any_depth(tmp_path, opset):
    stick = yardstick(tmp_path, parse(NESTED, opset))

    def untaken(x, turns, outer):
        answer = stick.run({"x": np.float32(x), "turns": np.array(turns), "outer": np.array(outer)})
        assert list(answer.results) == ["y", "z"]
        return {name for name, is_taken in answer.branches.items() if not is_taken}

    otherwise, later, first = (
        'the else branch of If "gate"',
        'the then branch of If "first"',
        'the else branch of If "first"',
    )
    assert untaken([1, -1], 2, True) == {otherwise}
    assert untaken([1, 1], 1, True) == {otherwise, later, 'the then branch of If "sign"'}
    assert untaken([1, -1], 0, True) == {otherwise, later, first, 'the body of Loop "repeat"'}
    assert untaken([1, -1], 2, False) == {
        'the then branch of If "gate"',
        later,
        first,
        'the body of Loop "repeat"',
    }


def test_it_tells_a_branch_inside_a_function(tmp_path):
    model = parse(
        """g (float x, bool c) => (float y) { y = own.Pick(x, c) }
        <domain: "own", opset_import: ["" : 18]>
        Pick (v, flag) => (r) { r = If(flag) <
            then_branch = t () => (float a) { a = Neg(v) }, else_branch = e () => (float b) { b = Abs(v) }> }""",
        own=1,
    )
    answer = yardstick(tmp_path, model).run({"x": np.array(1, np.float32), "c": np.array(True)})
    assert {name.split()[1]: is_taken for name, is_taken in answer.branches.items()} == {
        "then": True,
        "else": False,
    }


@pytest.mark.parametrize(
    "nodes",
    [
        "y = QLinearMatMul(x, one, z, w, one, wz, wide, z)",
        "t = com.microsoft.QLinearAdd(x, one, z, z, one, z, one, z)"
        "  y = com.microsoft.QGemm(t, one, z, w, one, wz, , wide, z)",
        "a = DequantizeLinear(x, one, z)  b = DequantizeLinear(w, one, wz)  p = MatMul(a, b)"
        "  y = QuantizeLinear(p, wide, z)",
    ],
    ids=["QLinearMatMul", "QGemm after an op of unknown type", "QDQ"],
)
def test_int8_products_do_not_saturate_on_any_cpu(tmp_path, nodes):
    model = parse(
        f"""g (uint8[4,64] x) => (uint8[4,32] y)
        <float one = {{1}}, float wide = {{16384}}, uint8 z = {{0}}, int8 wz = {{0}}> {{ {nodes} }}""",
        com_microsoft=1,
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 32), 127, np.int8), "w"))
    stick, feeds = yardstick(tmp_path, model), {"x": np.full((4, 64), 250, np.uint8)}
    equally_right = list(stick.rounded_otherwise(feeds))
    assert equally_right
    for results in (stick.run(feeds).results, *equally_right):
        assert (results["y"] == round(250 * 127 * 64 / 16384)).all()
