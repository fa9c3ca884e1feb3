"""The models that the stored releases were built from. `python models.py FOLDER` saves them."""

import sys
from pathlib import Path

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array

_HEAD = '<ir_version: 10, opset_import: ["" : 18]>'
_GRAPHS = {
    # Both indices are computed, one from an input's contents and one from its shape. `gain` has a default.
    "lookup": """
        lookup (int64[batch, length] ids, float[8] gain) => (float[batch, length, 12] y)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}> {
            shifted = Add(ids, two)
            words = Gather(table, shifted)
            shape = Shape(ids)
            length = Gather(shape, one)
            places = Range(zero, length, one)
            positions = Gather(place_table, places)
            both = Add(words, positions)
            scaled = Mul(both, gain)
            product = MatMul(scaled, w)
            y = Relu(product)
        }""",
    # The manifest leaves the Softsign to onnxruntime, between two compiled steps.
    "mixed": """
        mixed (float[batch, 8] x) => (float[batch, 12] y) {
            product = MatMul(x, w)
            soft = Softsign(product)
            y = Add(soft, bias)
        }""",
    # The manifest gives it a flag that the compiler rejects, so it leaves a reproducer.
    "rejected": "rejected (float[4] x) => (float[4] y) { y = Relu(x) }",
}
_WEIGHTS = {
    "lookup": {"table": (20, 8), "place_table": (16, 8), "gain": (8,), "w": (8, 12)},
    "mixed": {"w": (8, 12), "bias": (12,)},
    "rejected": {},
}


def weights(name):
    """Eighths from -1 to 1, which no release of numpy computes differently."""
    return {
        key: ((np.arange(np.prod(shape)) * (5 + 2 * turn) % 17 - 8) / 8).astype(np.float32).reshape(shape)
        for turn, (key, shape) in enumerate(_WEIGHTS[name].items())
    }


def save_models(folder):
    for name, text in _GRAPHS.items():
        model = onnx.parser.parse_model(_HEAD + text)
        model.graph.initializer.extend(from_array(array, key) for key, array in weights(name).items())
        onnx.save(model, Path(folder) / f"{name}.onnx")


if __name__ == "__main__":
    save_models(sys.argv[1])
