"""Real models from both of torch's exporters. `make test-models` exports them and runs this."""

import os
from pathlib import Path

import numpy as np
import pytest

import farm

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])]
MODELS = Path(os.environ.get("FARM_TEST_MODELS", "models"))
TRANSFORMERS = ("bert", "gpt2", "smollm2")
DIMS = {"batch_size": 1, "sequence_length": 128}


@pytest.mark.parametrize("name", [*TRANSFORMERS, "resnet50"])
def test_it_builds_whole_and_agrees_with_onnxruntime(lab, name, exporter):
    dims = DIMS if name in TRANSFORMERS else {"batch_size": 1}
    built = lab.build(MODELS / f"{name}-{exporter}.onnx", dims=dims, min_cluster_size=4)
    assert built.variant.fallback_nodes == 0
    assert built.variant.distinct_clusters <= 4
    rng = np.random.default_rng(0)
    arrays = {
        "input_ids": rng.integers(0, 30000, (1, 128)),
        "attention_mask": (np.arange(128) < 100).astype(np.int64)[None],
        "token_type_ids": (np.arange(128) > 50).astype(np.int64)[None],
        "pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32),
    }
    built.assert_agrees(
        {each.name: arrays[each.name] for each in farm.load(built.bundle).get_inputs()}, tolerance=1e-3
    )


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_distinct_clusters_do_not_grow_with_the_layers(tmp_path, name, exporter):
    paths = [MODELS / f"{name}-{exporter}{cut}.onnx" for cut in ("-2l", "")]
    shallow, deep = (farm.plan(path, dims=DIMS, cache=tmp_path).jobs[0].variants[0] for path in paths)
    assert deep.clusters >= shallow.clusters + 10
    assert deep.distinct_clusters == shallow.distinct_clusters
