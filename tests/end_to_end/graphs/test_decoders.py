"""A decoder as onnxruntime-genai's builder writes it, and weights in ONNX's own 4-bit types."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import farm
from examples.generate import Decoder, InPlaceDecoder
from farm_runtime.engines.reference import onnxruntime
from tests.harness.building import Lab, parse

RANDOM = np.random.default_rng(0)
HEAD = 16
DECODER = """
g (int64[b, new] input_ids, int64[b, total] attention_mask, float[b, 1, past, 16] "past_key_values.0.key",
    float[b, 1, past, 16] "past_key_values.0.value") => (logits, "present.0.key", "present.0.value")
    <int64 one = {1}, int64[1] axis = {1}>
{
    count = ReduceSum<keepdims = 0>(attention_mask, axis)  last = Sub(count, one)  lasts = Cast<to = 6>(last)
    shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
    x = Gather(table, input_ids)
    qkv = com.microsoft.MatMulNBits<K = 32, N = 64, bits = 4, block_size = 16>(x, codes, scales)
    logits, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (qkv, "", "", "past_key_values.0.key", "past_key_values.0.value", lasts, total, cos, sin)
}"""


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def with_weights(text, opset=21, **weights):
    model = parse(text, opset, com_microsoft=1)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def decoder_model():
    angles, codes = floats(64, 8), RANDOM.integers(0, 256, (64, 2, 8), np.uint8)
    weights = {"table": floats(32, 32), "codes": codes, "scales": floats(64, 2) / 20}
    return with_weights(DECODER, cos=np.cos(angles), sin=np.sin(angles), **weights)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    built = Lab(tmp_path_factory.mktemp("decoder")).build(decoder_model())
    assert [(each.recipe, each.check) for each in built.variant.shards] == [("kernels", "passed")]
    return built


def two_turns(decoder):
    said = []
    for prompt in ([3, 1, 4, 1, 5, 9, 2], [6, 5, 3]):
        tokens = decoder.greedy(prompt)
        said += [next(tokens) for _ in range(6)]
    return said


def test_one_variant_serves_a_whole_chat_in_compiled_code(built, monkeypatch):
    peer = Decoder(onnxruntime.InferenceSession(built.model), HEAD)
    expected, session = two_turns(peer), farm.load(built.bundle)
    monkeypatch.delattr("farm_runtime.serving.fallback.FallbackRunner.run")
    for decoder in (Decoder(session, HEAD), InPlaceDecoder(session, HEAD, 40)):
        assert two_turns(decoder) == expected
        for name, cache in peer._cache.items():
            np.testing.assert_allclose(decoder._cache[name][:, :, : peer.length], cache, atol=1e-4)


@pytest.mark.slow
def test_prompts_of_several_lengths_share_code(built, lab):
    bound = lab.build(built.model, dims={"b": 1, "new": [3, 40]}, verify=True)
    assert bound.report.ok, bound.report.jobs[0].error
    assert [(each.shared_dims, each.shards[0].check) for each in bound.report.jobs[0].variants] == [
        (("new",), "passed")
    ] * 2


def test_only_a_bound_cache_grows_in_place(built):
    session = farm.load(built.bundle)
    bound, plain = InPlaceDecoder(session, HEAD, 9), Decoder(session, HEAD, room=9)
    given = [next(iter(each._cache.values())) for each in (bound, plain)]
    for decoder, cache in zip((bound, plain), given, strict=True):
        cache[...] = 7
        next(decoder.greedy([1, 2]))
    # A copy of the result would have had zeros after the new tokens.
    assert (given[0][:, :, :2] != 7).all() and (given[0][:, :, 2:] == 7).all()
    assert (given[1] == 7).all()


def test_a_full_cache_is_an_error_and_stays_whole(built):
    decoder = InPlaceDecoder(farm.load(built.bundle), HEAD, 4)
    tokens = decoder.greedy([1, 2, 3, 4])
    next(tokens)
    before = {name: cache.copy() for name, cache in decoder._cache.items()}
    with pytest.raises(farm.InputError, match="no room"):
        next(tokens)
    np.testing.assert_equal(decoder._cache, before)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 0, 0, 0], "the last position -1"),
        ([5, 5, 5, 5], "the last position 19"),
        ([1] * 12, "fit in the cache"),
    ],
)
def test_a_mask_that_does_not_fit_the_cache_is_refused_and_leaves_it_whole(built, mask, message):
    decoder = InPlaceDecoder(farm.load(built.bundle), HEAD, 4)
    next(decoder.greedy([1, 2, 3]))
    before = {name: cache.copy() for name, cache in decoder._cache.items()}
    with pytest.raises(farm.InputError, match=message):
        decoder._logits({"input_ids": np.array([[7]]), "attention_mask": np.array([mask])})
    np.testing.assert_equal(decoder._cache, before)


HYBRID = """
g (int64[b, new] input_ids, int64[b, total] attention_mask,
    float[b, 32, 3] "past.0.conv", float[b, 2, 16, 16] "past.0.recurrent",
    float[b, 1, sliding, 16] "past.1.key", float[b, 1, sliding, 16] "past.1.value")
    => (logits, "present.0.conv", "present.0.recurrent", "present.1.key", "present.1.value")
    <int64 one = {1}, int64[1] axis = {1}>
{
    count = ReduceSum<keepdims = 0>(attention_mask, axis)  last = Sub(count, one)  lasts = Cast<to = 6>(last)
    shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
    x = Gather(table, input_ids)  across = Transpose<perm = [0, 2, 1]>(x)
    mixed, "present.0.conv" = com.microsoft.CausalConvWithState(across, taps, "", "past.0.conv")
    along = Transpose<perm = [0, 2, 1]>(mixed)  keys = LpNormalization(along)  gates = MatMul(x, gating)
    decay, rate = com.microsoft.LinearAttentionGate(gates, biases, scales, gates)
    read, "present.0.recurrent" = com.microsoft.LinearAttention<q_num_heads = 2, kv_num_heads = 2>
        (along, keys, x, "past.0.recurrent", decay, rate)
    normal = com.microsoft.GatedRMSNorm(read, gains, x)  qkv = MatMul(normal, projection)
    logits, "present.1.key", "present.1.value" = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, local_window_size = 5, sliding_window_cache = 1>
        (qkv, "", "", "past.1.key", "past.1.value", lasts, total)
}"""


def test_states_and_a_sliding_cache_are_updated_in_place(lab, monkeypatch):
    weights = {"table": floats(32, 32), "taps": floats(32, 1, 4), "gating": floats(32, 2) / 4}
    weights |= {"biases": floats(2), "scales": -abs(floats(2)), "gains": floats(16)}
    built = lab.build(with_weights(HYBRID, projection=floats(32, 64) / 4, **weights), verify=True)
    assert built.report.ok and {(each.recipe, each.check) for each in built.variant.shards} == {
        ("kernels", "passed")
    }
    monkeypatch.setattr("examples.generate._SLACK", 2)
    session, peer = (
        farm.load(built.bundle),
        Decoder(onnxruntime.InferenceSession(built.model), HEAD, window=5),
    )
    plain, bound = Decoder(session, HEAD, window=5), InPlaceDecoder(session, HEAD, 0, window=5)
    monkeypatch.delattr("farm_runtime.serving.fallback.FallbackRunner.run")
    for count in (3, *[1] * 9, 12, 1, 2, 4, 1):
        expected = peer.read(tokens := RANDOM.integers(32, size=count))
        for decoder in (plain, bound):
            np.testing.assert_allclose(decoder.read(tokens), expected, atol=1e-4)
    (caches,) = bound._binding._caches.get().values()
    assert caches.inputs.keys() == bound._cache.keys()
    with pytest.raises(farm.InputError, match="room for its window of 5"):
        Decoder(session, HEAD, window=2).read([1])


def nibbles(dtype, *shape):
    return RANDOM.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, shape).astype(dtype)


def test_weights_in_onnx_s_own_4_bit_types(lab):
    signed, unsigned = ml_dtypes.int4, ml_dtypes.uint4
    model = with_weights(
        """g (float[n, 45] x, int64[n] ids) => (y0, y1, y2, y3, y4) {
            a = DequantizeLinear<axis = 0, block_size = 16>(signed, scales)  y0 = MatMul(x, a)
            b = DequantizeLinear<axis = 0, block_size = 16>(unsigned, scales, zeros)  y1 = MatMul(x, b)
            c = DequantizeLinear<axis = 1>(signed, channels)  y2 = MatMul(x, c)
            y3 = com.microsoft.GatherBlockQuantized<block_size = 16>(table, ids, rows)
            y4 = com.microsoft.GatherBlockQuantized<block_size = 16>(unsigned_table, ids, rows)
        }""",
        **{
            "signed": nibbles(signed, 45, 7),
            "unsigned": nibbles(unsigned, 45, 7),
            "zeros": nibbles(unsigned, 3, 7),
        },
        **{"table": nibbles(signed, 5, 48), "unsigned_table": nibbles(unsigned, 5, 48)},
        **{"scales": floats(3, 7), "channels": floats(7), "rows": floats(5, 3)},
    )
    built = lab.build(model, verify=True)
    (shard,) = built.variant.shards
    assert (built.variant.fallback_nodes, shard.recipe, shard.ops["MatMulNBits"]) == (0, "kernels", 2)
    built.assert_agrees({"x": floats(3, 45), "ids": np.array([4, 0, 2])})
