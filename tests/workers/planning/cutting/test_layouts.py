"""Which values cross a cut with their channels last."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from passes.shapes import ShapeAnalysis
from passes.shards import encapsulate
from tests.workers.iree_backend.kernels.cases import Cases
from tests.workers.iree_backend.kernels.compiled import expected_of
from workers.planning.cutting.layouts import with_channels_last


def group_norm(c, x):
    flat = c.op("InstanceNormalization", c.op("Reshape", x, [1, 2, -1]), c.array(2), c.array(2))
    return c.op("Reshape", flat, [1, 8, 5, 6])


BEFORE_THE_CUT = {
    "pool": (lambda c, x: c.op("MaxPool", x, kernel_shape=[2, 2]), "1 4 5 8"),
    "group norm": (group_norm, "1 5 6 8"),
    "tokens": (lambda c, x: c.op("Transpose", c.op("Reshape", x, [1, 8, 30]), perm=[0, 2, 1]), "1 30 8"),
    "one pixel": (lambda c, x: c.op("GlobalAveragePool", x), "1 8 1 1"),
    "output": (lambda c, x: c.output(x) or x, "1 8 5 6"),
}


@pytest.mark.parametrize(("make", "crossing"), BEFORE_THE_CUT.values(), ids=BEFORE_THE_CUT)
def test_what_crosses(make, crossing):
    c = Cases(0)
    y = make(c, c.op("Conv", c.input((1, 3, 5, 6)), c.array((8, 3, 1, 1))))
    c.output(c.op("Add", c.op("Relu", y), y))
    model = ir.serde.deserialize_model(c.model())
    nodes, shapes = tuple(model.graph), ShapeAnalysis(model)
    cuts = with_channels_last(SimpleNamespace(model=model, shapes=shapes), [nodes[:-2], nodes[-2:]])
    assert [" ".join(facts.shape) for facts in encapsulate(model, shapes, cuts)[1].shard.inputs] == [crossing]
    before, after = (expected_of(each, c.feeds) for each in (c.model(), ir.serde.serialize_model(model)))
    np.testing.assert_equal(after, before)
