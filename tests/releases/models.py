"""The models that the stored releases were built from. `python models.py FOLDER` saves them."""

import sys
from pathlib import Path

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array

_HEAD = '<ir_version: 10, opset_import: ["" : 18{}]>'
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
    # The rest are new in e754bf1. Here two sizes must agree or broadcast, and the index passes through a Mod.
    "pair": """
        pair (float[n, 8] a, float[m, 8] b, int64[k] ids) => (float[?, 8] y, float[k, 8] rows) <int64 many = {25}> {
            y = Add(a, b)
            wrapped = Mod(ids, many)
            rows = Gather(table, wrapped)
        }""",
    # The large weight has the If cut inside. Only its first branch reads the ids.
    "branching": """
        branching (bool first, int64[n] ids, float[m, 64] x) => (float[?, 64] y) {
            y = If(first) <
                then_branch = a () => (float[?, 64] looked_up) <int64 one = {1}> {
                    next = Add(ids, one)
                    rows = Gather(w, next)
                    product = MatMul(rows, w)
                    looked_up = Add(product, x)
                },
                else_branch = b () => (float[?, 64] negated) { negated = Neg(x) }
            >
        }""",
    "noisy": """
        noisy (float[n, 8] x) => (float[n, 8] y) {
            noise = RandomUniformLike(x)
            y = Add(x, noise)
        }""",
    "chat": """
        chat (float[b, new, 64] qkv, int64[b, total] mask, float[b, 1, past, 16] keys, float[b, 1, past, 16] values)
            => (y, new_keys, new_values) <int64 one = {1}, int64[1] axis = {1}> {
            count = ReduceSum<keepdims = 0>(mask, axis)
            last = Sub(count, one)
            lasts = Cast<to = 6>(last)
            shape = Shape(mask)
            length = Gather(shape, one)
            all = Cast<to = 6>(length)
            y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1>
                (qkv, "", "", keys, values, lasts, all, cos, sin)
        }""",
}
_WEIGHTS = {
    "lookup": {"table": (20, 8), "place_table": (16, 8), "gain": (8,), "w": (8, 12)},
    "mixed": {"w": (8, 12), "bias": (12,)},
    "pair": {"table": (20, 8)},
    "branching": {"w": (64, 64)},
    "chat": {"cos": (12, 8), "sin": (12, 8)},
}


def weights(name):
    """Eighths from -1 to 1, which no release of numpy computes differently."""
    return {
        key: ((np.arange(np.prod(shape)) * (5 + 2 * turn) % 17 - 8) / 8).astype(np.float32).reshape(shape)
        for turn, (key, shape) in enumerate(_WEIGHTS.get(name, {}).items())
    }


def save_models(folder):
    for name, text in _GRAPHS.items():
        model = onnx.parser.parse_model(
            _HEAD.format(', "com.microsoft" : 1' * ("com.microsoft" in text)) + text
        )
        model.graph.initializer.extend(from_array(array, key) for key, array in weights(name).items())
        onnx.save(model, Path(folder) / f"{name}.onnx")


if __name__ == "__main__":
    save_models(sys.argv[1])
