"""An upgraded model computes what the old one did, by onnxruntime on both."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from farm_runtime.engines.reference import Reference
from passes.folding import fold_shapes
from passes.opsets.upgrade import OLDEST_OPSET, upgrade_opset
from tests.harness.building import parse

CONSTANTS = """<float[4] up = {1, 1, 1.5, 3}, float[4] down = {1, 1, 0.6, 0.6}, float[4] mixed = {1, 1, 0.6, 1.7},
    float[2] two = {1, 2}, float[1,4] box = {0.5, 0.5, 3, 3}, int64[1] zero = {0}, int64[1,1,1,2] at = {3, 1}>"""
FEEDS = {
    "x": np.sin(np.arange(40, dtype=np.float32)).reshape(1, 2, 4, 5) * 10,
    "s": np.array([1, 1, 1.7, 0.6], np.float32),
}


def upgraded_opset(opset, nodes, **domains):
    old = parse(
        f"g (float[1,2,4,5] x, float[4] s) => (float[?,?,?,?] y) {CONSTANTS} {{ {nodes} }}", opset, **domains
    )
    (expected,) = Reference(old.SerializeToString()).run(FEEDS)
    model = upgrade_opset(ir.serde.deserialize_model(old))
    fold_shapes(model)
    (actual,) = Reference(ir.serde.serialize_model(model).SerializeToString()).run(FEEDS)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)
    return model.opset_imports[""]


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Upsample<scales = [1.0, 1.0, 2.5, 2.0]>(x)"),
        (9, 'y = Upsample<mode = "linear">(x, up)'),
        (10, 'y = Resize<mode = "linear">(x, mixed)'),
        *((10, f"y = Resize(x, {scales})") for scales in ("up", "down", "mixed", "s")),
        (11, 'e = Constant<value = float[0] {}>()  y = Resize<mode = "cubic">(x, e, up)'),
        *(
            (11, f"y = {op}<axis = {n}>(x)")
            for op in ("Softmax", "LogSoftmax", "Hardmax")
            for n in (0, 2, 3, -1)
        ),
        (12, "y = Hardmax(x)"),
        (7, "y = Pad<pads = [0,0,1,0,0,0,0,2], value = 1.5>(x)"),
        (10, 'y = Pad<pads = [0,0,1,0,0,0,0,2], mode = "edge">(x)'),
        (7, "y = Clip<min = 1.0>(x)"),
        (9, "y = Slice<starts = [1, 0], ends = [3, -1], axes = [2, 3]>(x)"),
        (9, "y, i = TopK<k = 2>(x)"),
        (11, "a, y = Split<axis = 3, split = [2, 3]>(x)"),
        (11, "r = ReduceSum<axes = [1]>(x)  q = Squeeze<axes = [1]>(r)  y = Unsqueeze<axes = [-1]>(q)"),
        (7, "y = BatchNormalization<spatial = 1>(x, two, two, two, two)"),
        (7, "y, mask = Dropout<ratio = 0.3>(x)"),
        (9, "u = Cast<to = 1>(at)  y = Scatter<axis = 3>(x, at, u)"),
        (10, "y = RoiAlign<output_height = 2, output_width = 2>(x, box, zero)"),
        (6, "y = Relu(x)"),
    ],
)
def test_an_op_keeps_its_meaning(opset, nodes):
    assert upgraded_opset(opset, nodes) == OLDEST_OPSET


def test_bodies_and_other_domains_are_no_obstacle():
    nodes = """
        g = com.microsoft.Gelu(x)
        b = ai.onnx.ml.Binarizer(g)
        m = ReduceMax<keepdims = 0>(b)
        c = Cast<to = 9>(m)
        y = If(c) <then_branch = t () => (float[?,?,?,?] p) { p = Softmax<axis = 1>(g) },
                   else_branch = e () => (float[?,?,?,?] q) { q = ReduceSum<axes = [1]>(g) }>"""
    assert upgraded_opset(11, nodes, com_microsoft=1, ai_onnx_ml=1) == OLDEST_OPSET


def test_a_model_with_an_op_that_has_no_newer_form_is_left_alone():
    assert upgraded_opset(8, "a = Affine<alpha = 2.0, beta = 1.0>(x)  y = Softmax(a)") == 8


def test_every_attribute_that_an_op_lost_is_made_up_for():
    """Guards the table of changes against omissions."""
    from passes.opsets.upgrade import _CHANGES

    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or not onnx.defs.has(schema.name, OLDEST_OPSET) or schema.name == "Scan":
            continue
        first = onnx.defs.get_schema(schema.name, 7).since_version if onnx.defs.has(schema.name, 7) else 7
        lost = set(schema.attributes) - set(onnx.defs.get_schema(schema.name, OLDEST_OPSET).attributes)
        if first <= schema.since_version < OLDEST_OPSET and lost:
            assert schema.since_version < _CHANGES[schema.name][0], schema.name
