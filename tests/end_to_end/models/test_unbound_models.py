"""Real models with unbound dims, of which IREE compiles some not at all as a whole."""

import numpy as np
import pytest

import farm
from farm.model.source import Source
from tests.harness.building import MINILM

pytestmark = pytest.mark.slow

PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "hf://onnx-community/Kokoro-82M-v1.0-ONNX/onnx/model.onnx"


def tokens(limit, *shape):
    return np.random.default_rng(0).integers(1, limit, shape)


def build(lab, source, share):
    built = lab.build(Source.find(source).path, min_cluster_size=4)
    assert built.variant.fallback_nodes <= (1 - share) * built.variant.nodes
    assert {shard.check for shard in built.variant.shards} == {"passed"}
    return built


@pytest.mark.parametrize("source", [MINILM, MINILM.replace("model.onnx", "model_quantized.onnx")])
def test_minilm(lab, source):
    sizes = [(1, 1), (2, 17), (1, 128)]
    inputs = [
        {
            "input_ids": tokens(30000, *size),
            "attention_mask": np.ones(size, np.int64),
            "token_type_ids": np.zeros(size, np.int64),
        }
        for size in sizes
    ]
    built = build(lab, source, 1)
    assert built.variant.distinct_clusters <= 4
    assert farm.verify(built.bundle, inputs=inputs).ok


def test_piper(lab):
    scales = np.array([0, 1, 0], np.float32)
    inputs = [{"input": tokens(120, 1, n), "input_lengths": np.array([n]), "scales": scales} for n in (3, 41)]
    build(lab, PIPER, 0.9).assert_agrees(*inputs, tolerance=1e-3)


def test_kokoro(lab):
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    inputs = {"input_ids": tokens(170, 1, 16), "style": style, "speed": np.ones(1, np.float32)}
    assert farm.verify(build(lab, KOKORO, 0.9).bundle, inputs=[inputs]).ok
