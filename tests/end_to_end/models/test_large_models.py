"""Real and deep models. FARM_TEST_MODELS names the folder that `benchmarks.export_models` wrote."""

import os
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import yaml

import farm
from benchmarks.decoder import write_decoder
from examples.generate import Decoder
from farm_runtime.engines.reference import onnxruntime
from tests.harness.building import MINILM
from tests.harness.stock import assert_stock_agrees

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples/smollm2.yaml"
WHY_IS_THE_SKY_BLUE = [1, 4093, 198, 4898, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198]


def exported(name):
    path = Path(os.environ.get("FARM_TEST_MODELS", "models"), f"{name}.onnx").absolute()
    if not path.exists():
        pytest.skip(f"needs {path}: see benchmarks/export_models.py")
    return path


def ones(length, *names):
    return {name: np.ones((1, length), np.int64) for name in names}


def test_a_key_value_cache_gives_onnxruntime_s_greedy_tokens(shop):
    model = exported("smollm2-kv-dynamo")
    (job,) = yaml.safe_load(EXAMPLE.read_text())["jobs"]
    built = shop.build(model, dims=job["dims"], variants=job["variants"])
    assert [variant.fallback_nodes for variant in built.report.jobs[0].variants] == [0, 0]
    sessions = (
        farm.load(built.bundle),
        onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]),
    )
    actual, expected = (list(islice(Decoder(each, 64).greedy(WHY_IS_THE_SKY_BLUE), 20)) for each in sessions)
    assert actual == expected
    assert len(set(expected)) > 10


def test_smollm2_under_the_stock_runtime(shop, tmp_path):
    built = shop.build(exported("smollm2-dynamo"), dims={"batch_size": 1, "sequence_length": 15})
    farm.export(built.bundle, tmp_path)
    feeds = {"input_ids": np.array([WHY_IS_THE_SKY_BLUE])} | ones(15, "attention_mask")
    assert_stock_agrees(tmp_path, built.model, feeds, tolerance=1e-3)


def test_126_layers_under_the_stock_runtime(shop, tmp_path):
    model = write_decoder(tmp_path / "decoder.onnx", layers=126)
    farm.export(shop.build(model, dims={"batch_size": 1, "sequence_length": 128}).bundle, tmp_path)
    assert_stock_agrees(tmp_path, model, {"input_ids": np.arange(128)[None] * 7})


def test_dynamic_minilm_stops_at_512_tokens(shop):
    built, names = shop.build(MINILM), ("input_ids", "attention_mask", "token_type_ids")
    assert built.run(**ones(512, *names))[0].shape == (1, 512, 384)
    with pytest.raises(farm.InputError, match="sequence_length=513"):
        built.run(**ones(513, *names))


def test_quantised_minilm_is_judged_by_onnxruntime_s_own_spread(shop):
    model = MINILM.replace("model.onnx", "model_quantized.onnx")
    built = shop.build(model, dims={"batch_size": 1, "sequence_length": 32}, verify=True)
    assert built.report.ok, built.report.jobs[0].error
    assert built.variant.verified.ok
