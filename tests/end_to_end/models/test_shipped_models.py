"""Models as people ship them, each made by its own tool. `make test-shipped` exports them and runs this."""

import os
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import farm
from examples.generate import Decoder, InPlaceDecoder
from farm.model.source import Source
from farm_runtime.engines.reference import onnxruntime
from tests.harness.stock import run_on_stock

pytestmark = pytest.mark.slow
MODELS = Path(os.environ.get("FARM_TEST_MODELS", "models"))
RANDOM = np.random.default_rng(0)
WHY_IS_THE_SKY_BLUE = [1, 4093, 198, 4898, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198]


SENTENCES = {
    "mpnet": (
        [0, 2000, 4252, 2833, 4423, 14527, 2062, 2000, 13975, 3903, 1016, 2],
        [0, 2133, 2120, 2115, 2448, 2003, 4072, 1033, 2],
    ),
    "t5": (
        [37, 1704, 4216, 3, 20400, 4418, 7, 147, 8, 19743, 1782, 5, 1],
        [571, 186, 151, 619, 16, 4308, 58, 1],
    ),
}
"""The tokens of "The quick brown fox jumps over the lazy dog." and of "How many people live in Berlin?"."""


def sentences(tokenizer):
    """The first is repeated, so that its tokens lie further apart than any table of distances reaches."""
    first, second = SENTENCES[tokenizer]
    lengths = np.array([[len(first) * 16], [len(second)]])
    ids = np.array([first * 16, second + [int(tokenizer == "mpnet")] * (len(first) * 16 - len(second))])
    return {"input_ids": ids, "attention_mask": (np.arange(ids.shape[1]) < lengths).astype(np.int64)}


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_ships(lab, model, *samples, seed=None):
    """No fallback, onnxruntime's answers, and the session's own from the stock runtime."""
    built = lab.build(model, min_cluster_size=4)
    assert built.variant.fallback_nodes == 0
    assert {shard.check for shard in built.variant.shards} == {"passed"}
    (verified,) = farm.verify(built.bundle, inputs=samples).variants
    assert verified.agreement.ok, verified.agreement.detail
    assert (verified.untaken_branches, verified.fallback_share) == ((), 0)
    session, folder = farm.load(built.bundle), farm.export(built.bundle, lab.folder / "export").parent
    for feeds in samples:
        own = session.run(None, feeds if seed is None else feeds | {"farm.seed": seed})
        ordered = [feeds[each.name] for each in session.get_inputs()]
        np.testing.assert_equal(run_on_stock(folder, ordered, len(own)), own)
    return built


def decoder_call(reference, new, past):
    """With the cache that the earlier tokens leave."""
    tokens = (WHY_IS_THE_SKY_BLUE * 3)[: past + new]
    names = [port.name for port in reference.get_inputs() if port.name.startswith("past")]
    caches = [floats(1, 3, 0, 64)] * len(names)
    if past:
        caches = reference.run(
            [name.replace("past_key_values", "present") for name in names], decoder_call(reference, past, 0)
        )
    given = {"input_ids": np.array([tokens[past:]]), "attention_mask": np.ones((1, past + new), np.int64)}
    return given | dict(zip(names, caches, strict=True))


@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_smollm2_from_the_builder(lab, precision):
    model = MODELS / f"smollm2-{precision}/model.onnx"
    reference = onnxruntime.InferenceSession(model)
    built = assert_ships(
        lab, model, *(decoder_call(reference, *sizes) for sizes in ((15, 0), (1, 40), (5, 9)))
    )
    session = farm.load(built.bundle)
    decoders = (
        Decoder(session, 64),
        InPlaceDecoder(session, 64, 64),
        Decoder(reference, 64),
    )
    plain, in_place, expected = (list(islice(each.greedy(WHY_IS_THE_SKY_BLUE), 30)) for each in decoders)
    assert plain == in_place and len(set(plain)) > 15
    if precision == "fp32":  # At int4 each side rounds its activations, and a near tie may go either way.
        assert plain == expected


def test_distinct_clusters_do_not_grow_with_a_decoder_s_layers(tmp_path):
    paths = [MODELS / f"smollm2-int4{cut}/model.onnx" for cut in ("-3l", "")]
    shallow, deep = (farm.plan(path, cache=tmp_path).jobs[0].variants[0] for path in paths)
    assert deep.clusters >= shallow.clusters + 27
    assert deep.distinct_clusters <= 4


def test_whisper_s_merged_decoder(lab):
    def call(new, past, heard):
        caches = {
            f"past_key_values.{n}.{side}.{part}": floats(1, 6, length, 64)
            for n in range(4)
            for side, length in (("decoder", past), ("encoder", heard))
            for part in ("key", "value")
        }
        given = {
            "input_ids": RANDOM.integers(0, 50000, (1, new)),
            "encoder_hidden_states": floats(1, 1500, 384),
        }
        return given | caches | {"use_cache_branch": np.array([past > 0])}

    built = assert_ships(
        lab, MODELS / "whisper-tiny/decoder_model_merged.onnx", call(4, 0, 0), call(1, 4, 1500)
    )
    assert sorted(shard.uses for shard in built.variant.shards)[-2:] == [4, 4]  # One layer for each branch.


def assert_modest(built):
    assert max(record.peak_memory_bytes for record in built.report.core_usage.records) < 1 << 30


def test_mpnet(lab):
    assert_modest(assert_ships(lab, MODELS / "mpnet-dynamo.onnx", sentences("mpnet")))


def test_eight_lengths_of_mpnet_share_their_code(lab):
    lengths = [16, 32, 64, 96, 128, 192, 256, 384]
    built = lab.build(MODELS / "mpnet-dynamo.onnx", dims={"batch_size": 1, "sequence_length": lengths})
    variants = built.report.jobs[0].variants
    assert {(each.shared_dims, each.fallback_nodes) for each in variants} == {(("sequence_length",), 0)}
    assert {shard.check for each in variants for shard in each.shards} == {"passed"}
    assert_modest(built)


@pytest.mark.parametrize(
    "part", ["encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged"]
)
def test_flan_t5(lab, part):
    def session(name):
        return onnxruntime.InferenceSession(MODELS / f"flan-t5-small/{name}.onnx")

    source, answer = sentences("t5"), sentences("t5")["input_ids"][::-1, :150]
    (encoded,) = session("encoder_model").run(None, source)
    first = {"encoder_attention_mask": source["attention_mask"], "encoder_hidden_states": encoded}
    decoder = session("decoder_model")
    results = zip(
        decoder.get_outputs(), decoder.run(None, first | {"input_ids": answer[:, :-1]}), strict=True
    )
    caches = {port.name.replace("present", "past_key_values"): array for port, array in results}
    calls = [
        source
        if part == "encoder_model"
        else caches | first | {"input_ids": ids, "use_cache_branch": np.array([cached])}
        for ids, cached in ((answer, False), (answer[:, -1:], True))
    ]
    names = [port.name for port in session(part).get_inputs()]
    samples = [{name: call[name] for name in names} for call in calls[part == "decoder_with_past_model" :]]
    assert_modest(assert_ships(lab, MODELS / f"flan-t5-small/{part}.onnx", *samples))


def test_bert_after_onnxruntime_s_optimiser(lab):
    mask = (np.arange(40) < np.array([[40], [23]])).astype(np.int64)
    feeds = {
        "input_ids": RANDOM.integers(0, 30000, (2, 40)),
        "attention_mask": mask,
        "token_type_ids": 1 - mask,
    }
    built = assert_ships(lab, MODELS / "bert-optimised.onnx", feeds)
    assert any("Attention" in shard.ops and shard.uses == 12 for shard in built.variant.shards)
    with pytest.raises(farm.InputError, match="out of range"):
        built.run(**feeds | {"input_ids": feeds["input_ids"] + 30000})


def test_detr(lab):
    assert_ships(lab, MODELS / "detr/model.onnx", {"pixel_values": floats(1, 3, 330, 421)})


def test_piper(lab):
    model = Source.find("hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx").path
    feeds = {"input": RANDOM.integers(14, 60, (1, 41)), "input_lengths": np.array([41])}
    assert_ships(lab, model, feeds | {"scales": np.array([0.667, 1, 0.8], np.float32)}, seed=0)


def test_kokoro(lab):
    model = Source.find("hf://onnx-community/Kokoro-82M-v1.0-ONNX/onnx/model.onnx").path
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]])
    assert_ships(
        lab, model, {"input_ids": ids, "style": floats(1, 256) / 10, "speed": np.ones(1, np.float32)}
    )


def test_silero(lab):
    samples = [
        {"input": floats(2, length) / 10, "state": floats(2, 2, 128) / 10, "sr": np.array(rate)}
        for length, rate in ((576, 16000), (288, 8000))
    ]
    assert_ships(lab, MODELS / "silero/silero_vad/data/silero_vad.onnx", *samples)
