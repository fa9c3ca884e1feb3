"""A float16 model's values stay in float32 from one cluster to the next, as they do in onnxruntime."""

import numpy as np

from tests.workers.iree_backend.kernels.cases import Cases


def test_a_residual_may_pass_the_range_of_float16_between_layers(lab):
    c = Cases(0)

    def half(*shape, scale=1):
        return c.weight(c.array(shape) * scale, np.float16)

    x = c.op("Gather", half(9, 32), c.input((2, 5), np.int64, {1: "length"}, np.arange(10).reshape(2, 5) % 9))
    for _ in range(4):
        y = c.op("LayerNormalization", x, half(32), half(32))
        y = c.op("Relu", c.op("MatMul", y, half(32, 64, scale=100)))
        x = c.op("Add", x, c.op("MatMul", y, half(64, 32, scale=100)))
    c.output(c.op("MatMul", c.op("LayerNormalization", x, half(32)), half(32, 3)))
    built = lab.build(c.model(), max_cluster_size=16)
    assert built.variant.clusters >= 3 and not built.fallback_ops
    assert np.isfinite(built.run(**c.feeds)[0]).all()
    built.assert_agrees(c.feeds, tolerance=4e-3)
