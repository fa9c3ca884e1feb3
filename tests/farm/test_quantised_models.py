"""ResNet-50 as onnxruntime's own quantiser writes it. `make test-models` exports the float model."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.building import command

MODELS = Path(os.environ.get("FARM_TEST_MODELS", "models"))


class Images:
    """What the quantiser calibrates on."""

    def __init__(self):
        self._left = list(np.random.default_rng(0).standard_normal((2, 1, 3, 224, 224), np.float32))

    def get_next(self):
        return {"pixel_values": self._left.pop()} if self._left else None


@pytest.mark.slow
@pytest.mark.parametrize("scales", ["tensor", "channel"])
@pytest.mark.parametrize(("form", "activations"), [("QOperator", "QUInt8"), ("QDQ", "QInt8")])
def test_a_quantised_resnet_is_compiled_whole_and_verifies(lab, form, activations, scales):
    from onnxruntime import quantization

    path = lab.folder / "quantised.onnx"
    quantization.quantize_static(
        lab.save(onnx.load(MODELS / "resnet50-dynamo.onnx")),
        path,
        Images(),
        quant_format=quantization.QuantFormat[form],
        per_channel=scales == "channel",
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType.QInt8,
    )
    built = lab.build(path, dims={"batch_size": 1}, min_cluster_size=4)
    assert built.fallback_ops == []
    verified = command("verify", built.bundle)
    assert verified.returncode == 0, verified.stdout + verified.stderr
