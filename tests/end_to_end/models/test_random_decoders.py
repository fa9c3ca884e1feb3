"""Each kind of decoder that onnxruntime-genai's builder writes, narrow and with random weights."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import farm
from examples.generate import Decoder, InPlaceDecoder, window_of
from farm_runtime.engines.reference import onnxruntime
from workers.check.compare import relative_error

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
PYTHON = ROOT / os.environ.get("FARM_TEST_EXPORT_VENV", ".venv-export") / "bin/python"
NAMES = ("gemma3", "gemma2", "phi4", "lfm2", "qwen3.5", "gpt-oss", "lfm2-moe", "qwen3.5-moe")
CALLS = (9, *[1] * 80, 90, 1, 3, *[1] * 70)
"""Their numbers of tokens. A sliding cache has room for 80, so steps and a prompt both make it drop some."""
TOLERANCES = {"fp32": 1e-4, "int4": 0.05}
"""With 4-bit weights, each side rounds its activations to 8 bits in its own way."""


@pytest.fixture(scope="module", params=NAMES)
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    command = [PYTHON, "-m", "benchmarks.random_decoders", request.param, "--narrow", "-o", folder]
    subprocess.run([*command, "--precision", *TOLERANCES], cwd=ROOT, check=True)
    return {precision: folder / f"{request.param}-{precision}" for precision in TOLERANCES}


@pytest.mark.parametrize("precision", TOLERANCES)
def test_it_is_whole_and_generates_as_on_onnxruntime(lab, exported, precision):
    built = lab.build(exported[precision] / "model.onnx", verify=True)
    assert built.report.ok and built.variant.fallback_nodes == 0
    assert {shard.check for shard in built.variant.shards} == {"passed"}

    settings = json.loads((exported[precision] / "genai_config.json").read_bytes())["model"]
    session, head_size, window = (
        farm.load(built.bundle),
        settings["decoder"]["head_size"],
        window_of(settings),
    )
    peer = Decoder(onnxruntime.InferenceSession(built.model), head_size, 0, window)
    plain, bound = (
        Decoder(session, head_size, 0, window),
        InPlaceDecoder(session, head_size, sum(CALLS), window),
    )
    random, errors = np.random.default_rng(0), []
    for count in CALLS:
        tokens = random.integers(settings["vocab_size"], size=count).tolist()
        errors.append(relative_error(scores := plain.read(tokens), peer.read(tokens)))
        np.testing.assert_array_equal(bound.read(tokens), scores)
    # That rounding may also send a token to another expert.
    assert np.quantile(errors, 0.9 if precision == "int4" else 1) < TOLERANCES[precision]
    (caches,) = bound._binding._caches.get().values()
    assert caches.inputs.keys() == bound._cache.keys()
