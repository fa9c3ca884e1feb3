"""Real models: each .onnx file in the folder that FARM_TEST_MODELS names."""

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from passes.shapes import bind_dims
from tests.passes.shapes.oracle import check_claims, check_folding, observe, random_feeds

FOLDER = os.environ.get("FARM_TEST_MODELS")
PATHS = sorted(Path(FOLDER).glob("*.onnx")) if FOLDER else []
# Inputs whose contents must make sense: speech models' controls, chosen so that they add no noise.
CONTROLS = {"scales": [0, 1, 0], "speed": [1]}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)]


def bindings(model):
    names = dict.fromkeys(
        d.value for value in model.graph.inputs for d in value.shape if not isinstance(d, int)
    )
    for batch, length, past in ((1, 1, 0), (2, 7, 1), (1, 3, 5), (3, 1, 2)):
        sizes = {}
        for index, name in enumerate(names):
            kinds = {"batch": batch, "total": past + length, "past": past, "decoder": length + index % 3}
            kinds["samples"] = 401 * length  # wav2vec2's convolutions need 400 for one frame.
            sizes[name] = next((size for kind, size in kinds.items() if kind in name), length)
        yield sizes


def feeds_for(model, sizes):
    feeds = random_feeds(model, sizes)
    for name, array in feeds.items():
        if name in CONTROLS:
            feeds[name] = np.array(CONTROLS[name], array.dtype)
        elif "mask" in name or "lengths" in name:
            feeds[name] = np.ones_like(array)
    return feeds


def test_every_rank_is_known_and_no_claim_is_wrong(path):
    model = ir.load(path)
    count = sum(bool(value.name) for node in model.graph for value in node.outputs)
    for observed in observe(model, [feeds_for(model, sizes) for sizes in bindings(model)]):
        assert check_claims(model, observed) == count


def test_folding_with_unbound_dims_keeps_the_numbers(path):
    model = ir.load(path)
    check_folding(model, [feeds_for(model, sizes) for sizes in bindings(model)])


def test_folding_with_bound_dims_keeps_the_numbers(path):
    model = ir.load(path)
    sizes = list(bindings(model))[1]
    feeds = feeds_for(model, sizes)
    bind_dims(model, sizes)
    check_folding(model, [feeds])
