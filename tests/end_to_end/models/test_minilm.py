"""The main job, on a real model."""

import json
import random

import numpy as np
import onnx
import pytest

import farm
from farm.model.source import Source
from tests.harness.building import MINILM, Built, Lab, command

DIMS = {"batch_size": 1, "sequence_length": 128}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, ray_address):
    return Lab(tmp_path_factory.mktemp("minilm"), ray_address)


@pytest.fixture(scope="module")
def first(lab):
    report = farm.build(MINILM, dims=DIMS, output=lab.output, cache=lab.cache, address=lab.address)
    return Built(Source.find(MINILM).path, lab.output / "model", report)


def sentence(seed):
    ids = np.random.default_rng(seed).integers(0, 30522, (1, 128))
    mask = (np.arange(128) < 90).astype(np.int64)[None]
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 1 - mask}


def build_without_ray(lab, source):
    """Nothing listens at this address, so a build that needed Ray would fail."""
    dims = [f"--dim={name}={size}" for name, size in DIMS.items()]
    done = command("build", source, *dims, "-o", lab.output, "--cache", lab.cache, "--address", "127.0.0.1:1")
    assert done.returncode == 0, done.stderr
    assert "Ray" not in done.stderr
    return json.loads((lab.output / "report.json").read_text())


def test_it_agrees_with_onnxruntime_and_its_layers_are_one_shard(first):
    first.assert_agrees(sentence(0), sentence(1), tolerance=1e-3)
    variant = first.variant
    assert variant.fallback_nodes == 0
    assert first.report.compiles == variant.distinct_clusters <= 4
    assert max(shard.uses for shard in variant.shards) == 6
    assert {(shard.check, shard.recipe) for shard in variant.shards} == {
        ("passed", "data-tiling"),
        ("passed", "kernels"),
    }


def test_built_again_it_compiles_nothing(lab, first):
    report = build_without_ray(lab, MINILM)
    assert (report["compiles"], report["links"]) == (0, 0)
    assert report["cache_hits"] == first.variant.distinct_clusters


def test_a_disguised_fine_tune_compiles_nothing_and_gives_its_own_answers(lab, first):
    path = lab.save(disguised(onnx.load(first.model), random.Random(0)), "tuned")
    report = build_without_ray(lab, path)
    assert (report["compiles"], report["links"]) == (0, 0)
    tuned = Built(path, lab.output / "tuned", first.report)
    tuned.assert_agrees(sentence(0), tolerance=1e-3)
    assert np.abs(tuned.run(**sentence(0))[0] - first.run(**sentence(0))[0]).max() > 0.1


def disguised(model, rng):
    """Other weights, other inner names, and the nodes and weights in another valid order."""
    graph = model.graph
    kept = {"", *(value.name for value in (*graph.input, *graph.output))}
    names = {}

    def renamed(name):
        return name if name in kept else names.setdefault(name, f"v{rng.getrandbits(48):x}")

    noise = np.random.default_rng(0)
    weights = []
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype == np.float32:
            array = array + noise.standard_normal(array.shape, np.float32) * np.float32(0.02)
        weights.append(onnx.numpy_helper.from_array(array, renamed(tensor.name)))
    depth, ranked = {}, []
    for node in graph.node:
        node.name = f"n{rng.getrandbits(48):x}"
        node.input[:], node.output[:] = map(renamed, list(node.input)), map(renamed, list(node.output))
        rank = max((depth.get(name, 0) for name in node.input), default=0) + rng.uniform(0.1, 9)
        depth.update(dict.fromkeys(node.output, rank))
        ranked.append((rank, node))
    nodes = [node for _, node in sorted(ranked, key=lambda each: each[0])]
    shuffled = onnx.helper.make_graph(
        nodes, "other", graph.input, graph.output, rng.sample(weights, len(weights))
    )
    return onnx.helper.make_model(shuffled, ir_version=model.ir_version, opset_imports=model.opset_import)
