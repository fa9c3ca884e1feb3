"""Builds of checkpoints. A toy stands in for PyTorch, which test_pytorch.py runs."""

import importlib.metadata
import json
import shutil

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import farm
from farm.cache import Cache
from farm.checkpoints import exporting
from farm.checkpoints.exporting import ExportAnswer, Exporting
from farm.checkpoints.graph import ExportedGraph
from farm.checkpoints.tracing import BareModel, write_decoy
from tests.farm.checkpoints.files import arrays_of, save_checkpoint
from tests.harness.building import parse

WIDTH = 320
X = np.random.default_rng(0).standard_normal((3, WIDTH), np.float32)


def tensors(seed=None, dtype=np.float32):
    """Without a seed, those of a new model, whose biases are equal."""
    random = np.random.default_rng(seed or 0)
    biases = {name: random.standard_normal(WIDTH) * bool(seed) for name in ("inner.bias", "outer.bias")}
    made = {"inner.weight": random.standard_normal((WIDTH, WIDTH)) / 16, **biases}
    return {name: each.astype(dtype) for name, each in made.items()}


def right(given):
    weight, inner, outer = (each.astype(np.float32) for each in given.values())
    return np.maximum(X @ weight.T + inner, 0) + outer


@pytest.fixture
def exports(monkeypatch, tmp_path):
    """The names of the checkpoints that were exported."""

    def run(self, _):
        names.append(self.checkpoint.name)
        weights = arrays_of(decoy := write_decoy(self.checkpoint, tmp_path / f"decoy-{len(names)}"))
        model = parse(f"""g (float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{
            p = MatMul(x, w)  s = Add(p, a)  r = Relu(s)  y = Add(r, b) }}""")
        used = {"w": weights["inner.weight"].T, "a": weights["inner.bias"], "b": weights["outer.bias"]}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in used.items())
        bare = BareModel(ir.from_proto(model), decoy, weights)
        facts = {"checkpoint": self.checkpoint.identity, "decoder_weights": "float32", "exporter": "toy"}
        return ExportAnswer(graphs=[ExportedGraph(**facts, model=bare.onnx, traces=bare.traces)])

    names = []
    monkeypatch.setattr(Exporting, "run", run)
    monkeypatch.setattr(exporting, "installed", lambda _: "1.0")
    return names


def test_a_fine_tune_needs_no_export_and_its_equal_tensors_may_become_unequal(lab, exports):
    base = lab.build(save_checkpoint(lab.folder / "base-0.5B", tensors(), dropout=0.1, torch_dtype="float32"))
    assert base.report.jobs[0].name == "base-0.5B"
    np.testing.assert_allclose(base.run(x=X)[0], right(tensors()), atol=1e-4)
    for seed, dtype in enumerate((np.float32, np.float16, ml_dtypes.bfloat16), 1):
        tuned = tensors(seed, dtype)
        folder = save_checkpoint(
            lab.folder / f"tuned-{seed}", tuned, sharded=seed > 1, dropout=0, dtype="half"
        )
        built = lab.build(folder)
        assert (built.report.compiles, built.report.jobs[0].export.relative_error) == (0, None)
        np.testing.assert_allclose(built.run(x=X)[0], right(tuned), atol=1e-4)
    assert exports == [str(base.model)]
    cache = Cache(lab.cache, warn=pytest.fail)
    held = b"".join(cache.at_digest(entry.name) for entry in lab.cache.glob("entries/*/*"))
    assert not any(
        each.tobytes()[:32] in held for each in (*tensors(1).values(), tensors()["inner.weight"].T)
    )

    shutil.rmtree(lab.cache)
    assert farm.verify(built.bundle).ok
    assert not farm.verify(built.bundle, model=base.model).ok
    assert len(exports) == 1


def test_a_build_sees_what_has_changed(lab, exports):
    folder = save_checkpoint(lab.folder / "model", tensors())
    lab.build(folder)
    assert lab.build(folder).report.jobs[0].unchanged
    save_checkpoint(folder, tensors(1))
    np.testing.assert_allclose(lab.build(folder).run(x=X)[0], right(tensors(1)), atol=1e-4)
    (folder / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"model_type": "toy"}\r\n')
    assert lab.build(folder).report.ok
    assert len(exports) == 1
    (folder / "tokenizer_config.json").write_text("{}")
    lab.build(folder)
    save_checkpoint(folder, tensors(1), hidden_act="gelu")
    lab.build(folder)
    assert len(exports) == 3
    assert len(list((lab.output / "model").glob("*.graph"))) == 1


def test_a_bundle_is_no_more_open_than_the_weights(lab, exports):
    folder = save_checkpoint(lab.folder / "model", tensors())
    (folder / "model.safetensors").chmod(0o600)
    assert lab.build(folder).report.jobs[0].narrowed_mode == "600"


def replaced(file, content):
    return lambda folder: (folder / file).write_bytes(content)


def with_index(places):
    def change(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "must be a checkpoint, with a config.json"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Pickled weights.*never read"),
        (lambda f: (f / "model.safetensors").open("r+b").truncate(999), "damaged or cut short"),
        (replaced("model.safetensors", b"version https://git-lfs.github.com"), "git lfs pull"),
        (replaced("model.safetensors", b""), "damaged or cut short"),
        (replaced("config.json", b"{,}"), "config.json is not valid JSON"),
        (replaced("config.json", b"[]"), "config.json is no JSON object"),
        (replaced("modules.json", b"[1, 2]"), "no list of modules"),
        (replaced("adapter_config.json", b"{}"), "merge_and_unload"),
        (with_index({"a": "../outside.safetensors"}), "no safetensors file ../outside"),
        (with_index({"a": "config.json"}), "no safetensors file config.json"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_any_export(lab, exports, change, message):
    change(folder := save_checkpoint(lab.folder / "model", tensors()))
    with pytest.raises(farm.UsageError, match=message):
        farm.plan(folder, cache=lab.cache)
    assert not exports


def test_without_the_extra_the_error_names_it(lab, monkeypatch):
    monkeypatch.setattr(exporting, "installed", lambda name: importlib.metadata.version(f"no-{name}"))
    with pytest.raises(farm.UsageError, match=r"torch is not installed.*pip install '\.\[export\]'"):
        farm.plan(save_checkpoint(lab.folder / "model", tensors()), cache=lab.cache)
