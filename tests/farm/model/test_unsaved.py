"""Models that are no ONNX file. All their nodes fall back, except with torch, so that nothing is compiled."""

import contextlib
import importlib.util
import os
import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import farm
from farm.model import unsaved
from farm.model.hub import HubFile
from farm.output.folder import OutputFolder
from farm.output.kept_models import KeptModels
from farm_runtime.engines.reference import Reference
from tests.harness.layers import layered_model, sample_input
from tests.harness.local_workers import local_workers

X = {"x": sample_input()}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_CACHE", "cache")
    with local_workers():
        yield


def build(model, **keywords):
    return farm.build(model, options={"opt_out": "*"}, **keywords).jobs[0]


def kept():
    return sorted(Path("build/.farm").glob("*.models/*"))


def from_a_file_with_external_data(proto):
    Path("elsewhere").mkdir()
    onnx.save(proto, "elsewhere/m.onnx", save_as_external_data=True, size_threshold=0)
    return ir.load("elsewhere/m.onnx")


@pytest.mark.parametrize("make", [lambda proto: proto, ir.from_proto, from_a_file_with_external_data])
def test_a_model_in_memory_builds_as_its_file_would(make):
    model = make(layered_model())
    before, job = str(model), build(model, name="held", inputs=X)
    assert (job.name, job.model, job.variants[0].verified.ok) == ("held", f"<{type(model).__name__}>", True)
    assert str(model) == before
    (expected,) = Reference(layered_model().SerializeToString()).run(X)
    np.testing.assert_allclose(farm.load("build/held").run(None, X)[0], expected, rtol=1e-5)
    assert farm.verify("build/held").ok
    assert build(model, name="held").unchanged


def test_a_proto_too_large_for_one_file_gets_external_data(monkeypatch):
    monkeypatch.setattr(unsaved, "_LONGEST_PROTO", 1000)
    assert build(layered_model(), inputs=X).status == "ok"
    assert (kept()[0] / unsaved.DATA_FILE).stat().st_size >= 4 * 16 * 16 * 4


def test_only_the_model_that_the_bundle_names_is_kept():
    build(layered_model())
    first = kept()
    assert build(layered_model(2), expect={"max_fallback_nodes": 0}).status == "failed"
    assert (kept(), farm.verify("build/model").ok) == (first, True)
    build(layered_model(2))
    assert len(kept()) == 1 and kept() != first
    onnx.save(layered_model(), "model.onnx")
    build("model.onnx")
    assert kept() == []


def test_a_damaged_copy_is_written_again():
    build(layered_model())
    onnx.save(layered_model(2), kept()[0] / unsaved.MODEL_FILE)
    assert build(layered_model()).variants[0].nodes == 20


def test_a_conversion_is_kept_only_if_its_source_stood_still():
    digests, saved = iter("11123"), []

    def save(path):
        saved.append(path)
        onnx.save(layered_model(), path)

    model = unsaved.Unsaved("m.pt2", save, lambda: next(digests) * 16)
    with OutputFolder(Path("build").absolute()) as output, contextlib.ExitStack() as held:
        models = KeptModels(output, "model")
        assert models.keep(model, held) == models.keep(model, held)
        assert len(saved) == 1
        with pytest.raises(farm.FarmError, match="changed during the build"):
            models.keep(model, held)


def test_a_model_that_another_build_is_using_is_not_pruned():
    with OutputFolder(Path("build").absolute()) as output, contextlib.ExitStack() as held:
        path = KeptModels(output, "model").keep(unsaved.in_memory(layered_model(2)), held)
        build(layered_model())
        assert path.exists()


def test_a_plan_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert farm.plan(layered_model(), dims={"batch": 1}).jobs[0].variants[0].nodes == 20
    assert list(tmp_path.rglob("*.onnx")) == []


def test_what_cannot_be_a_model_is_refused_with_advice():
    proto = layered_model()
    onnx.save(proto, "m.onnx", save_as_external_data=True, size_threshold=0)
    empty = ir.from_proto(layered_model())
    empty.graph.initializers["w0"].const_value = None
    Path("farm.yaml").write_text("jobs: [{model: m.onnx}]")
    for model, keywords, said in [
        (proto, {}, 'the data of "w0" is in a file'),
        (empty, {}, '"w0" has no value'),
        (proto.graph, {}, "of type GraphProto; give `onnx.helper.make_model"),
        (empty.graph, {}, "give `onnx_ir.Model"),
        (b"\x08\x0a", {}, "onnx.load_from_string"),
        ({"weight": 1}, {}, "export it to ONNX first"),
        (onnx.ModelProto(), {}, "<ModelProto>: not an ONNX model"),
        (layered_model(), {"name": "../up"}, "holds a slash"),
        ("farm.yaml", {"name": "x"}, "names its own jobs"),
    ]:
        with pytest.raises(farm.UsageError, match=said):
            build(model, **keywords)
    assert kept() == []


@pytest.mark.skipif(importlib.util.find_spec("torch") is not None, reason="the extra is installed")
def test_a_pt2_file_asks_for_the_extra():
    with zipfile.ZipFile("model.PT2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    for verb in (farm.build, farm.plan):
        with pytest.raises(farm.UsageError, match="its extra `export`"):
            verb("model.PT2")


@pytest.mark.parametrize(
    "entry",
    ["data/constants/opaque_obj_0", "data/constants/Custom_obj_0", "data/aotinductor/model/code.so"],
)
def test_a_pt2_file_with_objects_or_machine_code_is_refused_unread(entry):
    with zipfile.ZipFile("model.pt2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
        archive.writestr(f"model/{entry}", "")
    with pytest.raises(farm.UsageError, match=f'holds "model/{entry}", which is neither a graph nor tensors'):
        farm.build("model.pt2", options={"trust_code": True})


def test_a_pt2_file_from_the_hub_needs_trust(monkeypatch):
    onnx.save(layered_model(), "fetched")
    asked = []
    monkeypatch.setattr(HubFile, "download", lambda file: asked.append(file) or (Path("fetched"), file))
    for verb in (farm.build, farm.plan):
        with pytest.raises(farm.UsageError, match="trust_code=true"):
            verb("hf://owner/repo/model.PT2")
    assert not asked
    assert farm.plan("hf://owner/repo/model.PT2", options={"trust_code": True}).ok


WITH_TORCH = """
import io, os, zipfile, numpy as np, torch, farm

class Shift(torch.nn.Module):
    def forward(self, x):
        return x + torch.tensor([0.5] * 64)

layers = torch.nn.Linear(32, 64), torch.nn.BatchNorm1d(64), Shift(), torch.nn.GELU(), torch.nn.Linear(64, 8)
network = torch.nn.Sequential(*layers).eval()
x = torch.randn(3, 32)
exported = torch.export.export(network, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
torch.export.save(exported, "saved.pt2")
for name, model in [("program", torch.onnx.export(network, (x,), dynamo=True)), ("saved", "saved.pt2")]:
    places = {"name": name, "options": {"min_cluster_size": 1}}
    assert farm.build(model, expect={"max_fallback_nodes": 0}, **places).ok
    (y,) = farm.load(f"build/{name}").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(y, network(x).detach().numpy(), atol=1e-5)
    assert farm.build(model, **places).jobs[0].unchanged
for model in (network, exported):
    try:
        farm.plan(model)
    except farm.UsageError as error:
        print(error)

class NoTensor:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)

torch.save(((NoTensor(),), {}), samples := io.BytesIO())
with zipfile.ZipFile("saved.pt2") as sound, zipfile.ZipFile("other.pt2", "w") as other:
    for name in sound.namelist():
        other.writestr(name, samples.getvalue() if "sample_inputs" in name else sound.read(name))
try:
    farm.plan("other.pt2")
except farm.UsageError as error:
    print(error)
"""


@pytest.mark.slow
def test_torchs_programs_give_what_torch_does():
    python = (
        Path(__file__).parents[3] / os.environ.get("FARM_TEST_EXPORT_VENV", ".venv-export") / "bin/python"
    )
    ran = subprocess.run([python, "-c", WITH_TORCH], capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("give `torch.onnx.export(") == 3
    assert "pickled objects that are not tensors" in ran.stdout and not Path("unpickled").exists()
    assert farm.verify("build/saved").ok
