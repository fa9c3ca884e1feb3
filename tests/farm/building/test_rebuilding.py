"""What a second build does, and does not, do again."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

from benchmarks.decoder import write_decoder
from tests.harness.building import Built, Lab, command

FEEDS = {"input_ids": np.arange(8)[None]}


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory, ray_address):
    lab = Lab(tmp_path_factory.mktemp("warm"), ray_address)
    built = lab.build(decoder(lab))
    assert built.report.compiles == built.variant.distinct_clusters == 3
    return lab.cache


@pytest.fixture
def warm(lab, warm_cache):
    shutil.copytree(warm_cache, lab.cache)
    return lab


def decoder(lab, layers=5, **settings):
    sizes = {"width": 128, "vocabulary": 64, "batch_size": 1, "sequence_length": 8}
    return write_decoder(lab.folder / "decoder.onnx", layers, **sizes, **settings)


def test_a_build_with_nothing_changed_imports_no_heavy_library(lab):
    model = lab.build("g (float[4] x) => (float[4] y) { y = Neg(x) }").model
    places = ("-o", lab.output, "--cache", lab.cache, "--set", "min_cluster_size=1")
    done = command("build", model, *places, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "farm.building.driver" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir", "onnxruntime", "iree.compiler", "ray"}


def test_an_unchanged_bundle_is_left_alone(warm):
    first = warm.build(decoder(warm))
    inode = (first.bundle / "weights.irpa").stat().st_ino
    second = warm.build(first.model)
    assert second.report.jobs[0].unchanged
    assert (second.bundle / "weights.irpa").stat().st_ino == inode
    assert (second.report.compiles, second.report.cache_hits, second.report.links) == (0, 3, 0)
    assert "load_graph" not in second.report.pass_times


@pytest.mark.parametrize("external_data", [True, False])
def test_new_weights_need_no_plan_no_compile_and_no_link(warm, external_data):
    before = warm.build(decoder(warm)).run(**FEEDS)[0]
    built = warm.build(decoder(warm, seed=1, external_data=external_data))
    assert (built.report.compiles, built.report.links) == (0, 0)
    built.assert_agrees(FEEDS)
    assert np.abs(built.run(**FEEDS)[0] - before).max() > 0.01


def test_a_weight_changed_in_place_with_its_time_set_back_is_seen(warm):
    first = warm.build(decoder(warm))
    before = first.run(**FEEDS)[0]
    data = first.model.with_name("decoder.onnx.data")
    stat = data.stat()
    with data.open("r+b") as file:
        file.write(np.arange(64, dtype=np.float32).tobytes())
    os.utime(data, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = warm.build(first.model)
    second.assert_agrees(FEEDS)
    assert np.abs(second.run(**FEEDS)[0] - before).max() > 0.01


@pytest.mark.parametrize("file", ["weights.irpa", "bundle.json"])
def test_a_damaged_bundle_is_written_again(warm, file):
    first = warm.build(decoder(warm))
    (first.bundle / file).write_bytes(b"damaged")
    warm.build(first.model).assert_agrees(FEEDS)


def test_more_layers_need_no_compile(warm):
    built = warm.build(decoder(warm, layers=70))
    assert (built.report.compiles, built.variant.clusters) == (0, 72)
    built.assert_agrees(FEEDS, tolerance=1e-3)


def test_only_an_edited_layer_is_compiled(warm):
    path = decoder(warm)
    layer = max(warm.build(path).variant.shards, key=lambda shard: shard.uses)
    model = onnx.load(path, load_external_data=False)
    [node for node in model.graph.node if node.op_type == "Sigmoid"][2].op_type = "Tanh"
    onnx.save(model, path)
    built = warm.build(path)
    (compiled,) = (shard for shard in built.variant.shards if shard.origin == "compiled")
    assert (built.report.compiles, compiled.nodes, compiled.uses) == (1, layer.nodes, 1)
    built.assert_agrees(FEEDS)


def test_a_large_constant_that_decides_code_is_never_taken_from_an_old_plan(lab):
    def built_with(first, last):
        sizes, parts = ", ".join(map(str, [first, *[1] * 63, last])), ", ".join(f"p{n}" for n in range(65))
        return lab.build(f"""
            g (float[68] x) => (float[?] y) <int64[65] sizes = {{{sizes}}}> {{
                {parts} = Split(x, sizes)
                y = Neg(p0)
            }}""")

    x = np.arange(68, dtype=np.float32)
    assert built_with(2, 3).run(x=x)[0].tolist() == [0, -1]
    assert built_with(3, 2).run(x=x)[0].tolist() == [0, -1, -2]


def test_fine_tunes_in_one_batch_share_each_compile_and_the_link(lab):
    models = [
        write_decoder(lab.folder / f"tune{seed}.onnx", 3, width=128, vocabulary=64, seed=seed)
        for seed in range(4)
    ]
    manifest = lab.folder / "batch.json"
    manifest.write_text(json.dumps({"jobs": [{"model": str(model)} for model in models]}))
    report = lab.build(manifest, dims={"batch_size": 1, "sequence_length": 8}).report
    assert (len(report.core_usage.records), report.compiles, report.links) == (3, 3, 1)
    for model in models:
        Built(model, lab.output / model.stem, report).assert_agrees(FEEDS)
