"""The small model that the commands' tests and the docs' examples build."""

import numpy as np
import onnx

from tests.harness.building import parse

WIDTH = 16


def layered_model(layers=4, activation="Tanh"):
    """`x` [batch, 16] through like layers to `y`. Nodes are named `layer0/MatMul` and so on."""
    values = ["x", *(f"h{n}" for n in range(1, layers)), "y"]
    body = "".join(
        f"""
        p{n} = MatMul({values[n]}, w{n})
        s{n} = Add(p{n}, b{n})
        a{n} = {activation}(s{n})
        m{n} = Mul(a{n}, {values[n]})
        {values[n + 1]} = Softmax(m{n})"""
        for n in range(layers)
    )
    model = parse(f"g (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) {{{body}}}")
    for place, node in enumerate(model.graph.node):
        node.name = f"layer{place // 5}/{node.op_type}"
    random = np.random.default_rng(0)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), f"{kind}{n}")
        for n in range(layers)
        for kind, shape in (("w", (WIDTH, WIDTH)), ("b", (WIDTH,)))
    )
    return model


def sample_input():
    return np.linspace(-1, 1, WIDTH, dtype=np.float32)[None]
