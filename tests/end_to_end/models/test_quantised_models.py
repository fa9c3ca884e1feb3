"""ResNet-50 as onnxruntime's own quantiser writes it. `make test-models` exports the float model."""

import os
from pathlib import Path

import pytest

from benchmarks.quantised import quantise
from tests.harness.building import command

MODELS = Path(os.environ.get("FARM_TEST_MODELS", "models"))


@pytest.mark.slow
@pytest.mark.parametrize("scales", ["tensor", "channel"])
@pytest.mark.parametrize(("form", "activations"), [("QOperator", "QUInt8"), ("QDQ", "QInt8")])
def test_a_quantised_resnet_is_compiled_whole_and_verifies(lab, form, activations, scales):
    source, path = MODELS / "resnet50-dynamo.onnx", lab.folder / "quantised.onnx"
    quantise(source, path, form, activations, per_channel=scales == "channel")
    built = lab.build(path, dims={"batch_size": 1}, min_cluster_size=4)
    assert built.fallback_ops == []
    verified = command("verify", built.bundle)
    assert verified.returncode == 0, verified.stdout + verified.stderr
