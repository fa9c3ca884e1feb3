"""Small models with seeded weights. Between them, they ask of a GPU what a lone op does not."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.decoder import write_decoder
from benchmarks.operators import Case
from farm_runtime.engines.reference import Reference
from tests.harness.building import parse
from tests.harness.layers import layered_model

_ENCODER = """g (int64[2,24] ids, int64[2,24] mask) => (float[2,24,64] y, float[2,64] pooled)
    <int64[4] split = {2, 24, 4, 16}, int64[3] whole = {2, 24, 64}, int64[2] across = {1, 2}, int64[1] tokens = {1},
     float scale = {0.25}, float never = {-1e9}> {
    x = Gather(table, ids)
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    qs = Reshape(q, split)  ks = Reshape(k, split)  vs = Reshape(v, split)
    qh = Transpose<perm = [0, 2, 1, 3]>(qs)  kh = Transpose<perm = [0, 2, 3, 1]>(ks)
    vh = Transpose<perm = [0, 2, 1, 3]>(vs)
    raw = MatMul(qh, kh)  scaled = Mul(raw, scale)
    wide = Unsqueeze(mask, across)  kept = Cast<to = 9>(wide)  scores = Where(kept, scaled, never)
    shares = Softmax(scores)  mixed = MatMul(shares, vh)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(back, whole)
    sum = Add(x, joined)  normal = LayerNormalization(sum, gain, bias)
    up = MatMul(normal, w1)  bent = Gelu(up)  down = MatMul(bent, w2)  y = Add(normal, down)
    pooled = ReduceMean<keepdims = 0>(y, tokens)
}"""
_ENCODER_WEIGHTS = {"table": (100, 64), "gain": (64,), "bias": (64,), "w1": (64, 256), "w2": (256, 64)}
_ENCODER_WEIGHTS |= dict.fromkeys(("wq", "wk", "wv"), (64, 64))
_CONVOLUTIONS = """g (float[2,3,12,12] x) => (float[2,10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1)  b = Relu(a)  c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1], group = 8>(c, w2)  e = Add(c, d)
    f = GlobalAveragePool(e)  flat = Flatten(f)  y = Gemm(flat, w3)
}"""
_HALVES = "g (float16[64,128] x) => (float16[64,64] y) { p = MatMul(x, w)  y = Relu(p) }"
_CONTROL = """g (float[4,16] x, int64 turns, bool flip) => (float[4,16] y) {
    h = Loop(turns, , x) <body = b (int64 i, bool on, float[4,16] s) => (bool next, float[4,16] t) {
        next = Identity(on)  p = MatMul(s, w)  t = Tanh(p)
    }>
    y = If(flip) <then_branch = t () => (float[4,16] n) { n = Neg(h) },
                  else_branch = e () => (float[4,16] a) { a = Abs(h) }>
}"""


def model_cases(*, with_float16):
    random = np.random.default_rng(0)

    def floats(*shape, dtype=np.float32):
        return random.standard_normal(shape).astype(dtype)

    def ids(*shape):
        return random.integers(0, 100, shape)

    def weighted(text, dtype=np.float32, **shapes):
        model = parse(text, opset=20)
        for name, shape in shapes.items():
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(floats(*shape, dtype=dtype) / 8, name)
            )
        return model

    mask = (np.arange(24) < [[24], [17]]) * 1
    turns = [(floats(4, 16), np.array(n), np.array(n > 0)) for n in (3, 0)]
    cases = [
        _case("layers", layered_model(), [(floats(1, 16),), (floats(37, 16),)]),
        _case("encoder", weighted(_ENCODER, **_ENCODER_WEIGHTS), [(ids(2, 24), mask)]),
        _case("decoder", _decoder(batch_size=1, sequence_length=16), [(ids(1, 16),)]),
        _case("decoder_of_any_length", _decoder(), [(ids(1, 1),), (ids(2, 19),)]),
        _case(
            "convolutions",
            weighted(_CONVOLUTIONS, w1=(8, 3, 3, 3), w2=(8, 1, 3, 3), w3=(8, 10)),
            [(floats(2, 3, 12, 12),)],
        ),
        _case("control", weighted(_CONTROL, w=(16, 16)), turns),
    ]
    if with_float16:
        halves = weighted(_HALVES, np.float16, w=(128, 64))
        cases.append(_case("halves", halves, [(floats(64, 128, dtype=np.float16),)], 2e-2))
    return cases


def _decoder(**dims):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "decoder.onnx")
        return onnx.load(write_decoder(path, 2, width=64, vocabulary=128, external_data=False, **dims))


def _case(name, model, calls, tolerance=2e-4):
    """The right answers are onnxruntime's."""
    reference, names = Reference(model.SerializeToString()), [each.name for each in model.graph.input]
    data_sets = [(inputs, reference.run(dict(zip(names, inputs, strict=True)))) for inputs in calls]
    return Case(name, model, data_sets, tolerance, tolerance)
