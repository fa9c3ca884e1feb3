"""Bad input exits 2, is named, and leaves an earlier bundle as it was."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from farm.model.wire import bytes_field
from tests.harness.building import parse
from tests.harness.layers import layered_model
from tests.releases.stored import SECOND
from workers.planning.protocol.given import MAX_NESTING, MAX_NODES

MODEL = Path("model.onnx")
DATA = Path("model.data")


def with_external_data(location=DATA.name):
    onnx.save(layered_model(), MODEL, save_as_external_data=True, location=DATA.name, size_threshold=0)
    model = onnx.load(MODEL, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = str(location)
    MODEL.write_bytes(model.SerializeToString())
    return DATA


def linked_outside():
    outside = with_external_data().rename(Path.cwd().with_suffix(".data"))
    DATA.symlink_to(outside)


def nested_too_deep():
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1])
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [], [output])
    for _ in range(MAX_NESTING + 5):
        node = helper.make_node("If", ["c"], ["y"], then_branch=graph)
        graph = helper.make_graph([node], "g", [], [output])
    MODEL.write_bytes(helper.make_model(graph).SerializeToString())


def graph(body):
    return lambda: onnx.save(parse(f"g (float[batch] x) => (float[batch] y) {{ {body} }}"), MODEL)


DAMAGE = {
    "missing": (MODEL.unlink, "does not exist"),
    "a folder": (lambda: (MODEL.unlink(), MODEL.mkdir()), ""),
    "empty": (lambda: MODEL.write_bytes(b""), "empty"),
    "truncated": (lambda: MODEL.write_bytes(MODEL.read_bytes()[:3000]), "cut short"),
    "random bytes": (lambda: MODEL.write_bytes(random.Random(0).randbytes(4096)), "not an ONNX model"),
    "a web page": (lambda: MODEL.write_text("<!doctype html><title>404</title>"), "not an ONNX model"),
    "an LFS pointer": (lambda: MODEL.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    "data missing": (lambda: with_external_data().unlink(), '"model.data" is missing'),
    "data cut short": (lambda: with_external_data().write_bytes(b"1234"), '"model.data" is cut short'),
    "data above": (lambda: with_external_data("../model.data"), "outside the model's folder"),
    "data by absolute path": (lambda: with_external_data(DATA.absolute()), "outside the model's folder"),
    "data behind a link": (linked_outside, "outside the model's folder"),
    "cyclic": (graph("a = Add(x, y)\n y = Relu(a)"), "cycle"),
    "an undefined value": (graph("y = Add(x, ghost)"), '"ghost"'),
    "an unknown op": (graph("y = Rleu(x)"), "Rleu"),
    "nested too deep": (nested_too_deep, f"more than {MAX_NESTING} deep"),
}


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_ino) for path in folder.iterdir()}


def assert_refused(ran, *words):
    assert (ran.status, ran.out) == (2, ""), ran.err
    for word in words:
        assert word in ran.err


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_model(cli, built, kind, ray_address):
    damage, cause = DAMAGE[kind]
    before = contents(built)
    damage()
    for command in (("build", "--address", ray_address), ("plan",), ("shapes",), ("init",)):
        assert_refused(cli(*command, MODEL), "model.onnx", cause)
    assert contents(built) == before


def test_a_path_that_is_not_utf8(cli):
    folder = Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    assert_refused(cli("plan", MODEL.rename(folder / MODEL)), r"caf\udce9", "not UTF-8")


def test_too_many_nodes(cli, built):
    MODEL.write_bytes(bytes_field(7, bytes_field(1, b"") * (MAX_NODES + 1)))
    assert_refused(cli("build", MODEL), "model.onnx", f"more than {MAX_NODES:,} nodes")


@pytest.mark.parametrize("seed", range(3))
def test_no_changed_byte_gives_a_traceback_or_an_internal_error(cli, seed):
    model, chance = layered_model(1), random.Random(seed)
    del model.graph.initializer[0]
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, [16, 16]))
    for _ in range(25):
        changed = bytearray(model.SerializeToString())
        changed[chance.randrange(len(changed))] = chance.randrange(256)
        MODEL.write_bytes(changed)
        for command in ("shapes", "plan"):
            ran = cli(command, MODEL)
            assert ran.status in (0, 2), ran.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("build model.onnx --dim bach=1", ['"bach"', 'did you mean "batch"?']),
        ("build model.onnx --dim batch=one", ["batch=one"]),
        ("build model.onnx --set min_clustr_size=1", ['did you mean "min_cluster_size"?']),
        ("build model.onnx --set tuning=fast", ["tuning", "fast"]),
        ("build model.onnx --target vulcan", ['did you mean "vulkan"?']),
        ("build model.onnx --job modle", ['did you mean "model"?']),
        ("build model.onnx --dims batch=1", ["--dims"]),
        ("build model.onnx --input in.npz --input lost.npz", ["--input", "lost.npz"]),
        ("build model.onnx --slots 0", ["--slots"]),
        ("build model.onnx --dim batch=1 -o in.npz", ["in.npz"]),
        ("build jobs.yaml", ["jobs.yaml"]),
        ("build hf://only-an-owner", ["hf://only-an-owner"]),
        ("buld model.onnx", ["buld"]),
        ("shapes model.onnx --dim bach=1", ['did you mean "batch"?']),
        ("shapes model.onnx --dim batch=1,2", ["one size"]),
        ("run build -i in.npz -o out.npz", ["did you mean build/model?"]),
        ("run build/model -i none.npz -o out.npz", ["none.npz"]),
        ("run build/model -i model.onnx -o out.npz", ["model.onnx"]),
        ("run build/model -o out.npz", ['"x"']),
        ("run build/model -i in.npz -o no/out.npz", ["no/out.npz"]),
        ("verify nowhere", ["nowhere"]),
        ("export build/model --target cuda-sm_80 -o shipped", ["cuda-sm_80"]),
        ("explain nowhere", ["nowhere"]),
        ("cache prune --max-size big", ['"big"']),
        ("cache prune --older-than 3", ['"3"']),
        ("cache stats --cache nosuch://place", ["nosuch"]),
    ],
)
def test_a_bad_command_line(cli, built, arguments, words):
    before = contents(built)
    assert_refused(cli(*arguments.split()), *words)
    assert contents(built) == before


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"x": np.ones((1, 16))}, "as float32, got float64"),
        ({"x": np.ones((2, 16), np.float32)}, "[1, 16], got shape [2, 16]"),
        ({"X": np.ones((1, 16), np.float32)}, 'has no input "X"'),
        ({}, 'missing input: expected "x"'),
    ],
)
def test_a_bad_sample_is_named_before_anything_is_planned(cli, monkeypatch, arrays, said):
    monkeypatch.delattr("farm.building.job.making.plan_variants")
    np.savez("bad.npz", **arrays)
    Path("farm.yaml").write_text("jobs: [{model: model.onnx, dims: {batch: 1}, inputs: [in.npz, bad.npz]}]")
    ran = cli("build", "farm.yaml")
    assert (ran.status, "bad.npz: " in ran.err, said in ran.err) == (2, True, True), ran.err


def test_a_lone_array_is_told_to_get_a_name(cli):
    np.save("x.npy", np.ones(3))
    ran = cli("run", SECOND / "build/mixed", "-i", "x.npy", "-o", "out.npz")
    assert ran.status == 2
    assert 'numpy.savez("in.npz", NAME=numpy.load("x.npy"))' in ran.err


@pytest.mark.parametrize("comment", ["// the first", "/* the first */"])
def test_a_comment_in_json_is_named(cli, comment):
    text = '{{"x-note": "a \\" // b /* c",\n"jobs": [{}\n{{"model": "model.onnx"}}]}}'
    Path("farm.json").write_text(text.format(comment))
    ran = cli("plan", "farm.json")
    assert ran.status == 2
    assert f"farm.json:2: JSON has no comments; remove the one that starts with {comment[:2]}" in ran.err
    Path("farm.json").write_text(text.format(""))
    assert cli("plan", "farm.json").status == 0
