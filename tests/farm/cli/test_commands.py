"""Each command, as a user types it."""

import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
import yaml

import farm
from farm_runtime.engines.reference import Reference
from tests.harness.building import parse
from tests.harness.layers import layered_model, sample_input

BUILD = ("build", "model.onnx", "--dim", "batch=1")
HOSTILE = "[red]é\x1b[2J\x7f\x9b\u202e\n</b>"


def test_a_build_prints_its_result_on_stdout_and_writes_three_reports(cli, built):
    for name in ("report.json", "report.html", "trace.json"):
        Path("build", name).unlink()
    ran = cli(*BUILD)
    assert (ran.status, ran.err) == (0, "")
    assert "batch=1: 20 nodes, 1 cluster, 1 distinct; none falls back" in ran.out
    assert "0 shards compiled, 1 from the cache" in ran.out
    assert "chosen" not in ran.out
    assert Path(ran.out.split()[-1]).name == "report.html"
    assert {"report.json", "report.html", "trace.json"} <= {path.name for path in Path("build").iterdir()}


def test_quiet_prints_nothing_and_json_prints_the_report(cli, built):
    assert vars(cli(*BUILD, "--quiet")) == {"status": 0, "out": "", "err": ""}
    assert json.loads(cli(*BUILD, "--json").out) == json.loads(Path("build/report.json").read_bytes())


def test_one_failed_job_exits_1_and_the_others_build(cli, built):
    Path("bad.onnx").write_bytes(b"\xff" * 64)
    Path("jobs.yaml").write_text("jobs: [{model: bad.onnx}, {model: model.onnx, dims: {batch: 1}}]")
    ran = cli("build", "jobs.yaml", "-o", "batch")
    assert ran.status == 1
    assert "error: bad: " in ran.err
    assert "bad: failed: " in ran.out
    assert "1 of 2 jobs failed" in ran.out
    assert Path("batch/model/bundle.json").exists()
    assert cli("build", "jobs.yaml", "--job", "mod*").status == 0
    assert cli("plan", "jobs.yaml").status == 1


@pytest.mark.parametrize(("tuning", "has_alternatives"), [("general", False), ("candidates", True)])
def test_tuning_shows_flags(cli, built, tuning, has_alternatives):
    out = cli(*BUILD, "--set", f"tuning={tuning}").out
    assert re.search(r"chosen: (kernels|data-tiling): --iree-hal-target-device", out)
    assert ("alternative: " in out) == has_alternatives


def test_a_plan_tells_cached_from_pending_and_writes_nothing(cli, built):
    before = sorted(Path().rglob("*"))
    plan = ("plan", "model.onnx", "--dim", "batch=1,2", "--set", "share_lengths=false")
    ran = cli(*plan, "-o", "elsewhere")
    assert ran.status == 0
    assert "used 1x, cached\n" in ran.out
    assert "used 1x, to compile, about " in ran.out
    assert "1 shard to compile, 1 in the cache; an estimated " in ran.out
    variants = json.loads(cli(*plan, "--json").out)["jobs"][0]["variants"]
    assert [variant["shards"][0]["origin"] for variant in variants] == ["cached", "pending"]
    assert sorted(Path().rglob("*")) == before


def test_run_verify_and_export(cli, built):
    assert cli("run", built, "--input", "in.npz", "--output", "out.npz").out == "y: float32 [1, 16]\n"
    (expected,) = Reference("model.onnx").run({"x": sample_input()})
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5)
    assert "host batch=1: agrees" in cli("verify", built).out
    assert Path(cli("export", built, "--target=host", "-o", "shipped").out.strip()).name == "run.flags"
    onnx.save(layered_model(activation="Relu"), "other.onnx")
    ran = cli("verify", built, "--model", "other.onnx", "--json")
    assert ran.status == 1
    assert json.loads(ran.out)["variants"][0]["agreement"]["ok"] is False


def test_explain_places_nodes(cli, built):
    assert cli(*BUILD, "--set", "opt_out=*").status == 0
    ran = cli("explain", built, "layer1/Tanh")
    assert ran.out == 'host batch=1: "layer1/Tanh" (Tanh) is outside compilation: opted out\n'
    cli(*BUILD)
    assert cli("explain", built, "Softmax").out.count("is in cluster 0, shard ") == 4
    assert cli("explain", built, "layer2/*").out.count("\n") == 5
    ran = cli("explain", built, "Sofmax")
    assert ran.status == 2
    assert 'did you mean "Softmax"?' in ran.err


def test_explain_names_the_ingredient_that_changed(cli, built, ray_address):
    assert "there is no earlier bundle" in cli("explain", built).out
    cli(*BUILD)
    assert "came from the cache" in cli("explain", built).out
    ran = cli(*BUILD, "--set", "compiler_flags=--iree-opt-level=O1", "--address", ray_address)
    assert "model: [1/1] shard " in ran.err
    assert cli("explain", built).out.endswith("last build: flags (nothing became --iree-opt-level=O1)\n")


def test_shapes(cli):
    assert "y: [batch, 16]\n" in cli("shapes", "model.onnx").out
    assert json.loads(cli("shapes", "model.onnx", "--json", "--dim", "batch=3").out)["h2"] == [3, 16]


def test_names_cannot_control_the_terminal_and_survive_json(cli):
    model = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    onnx.save(model, "odd.onnx")
    assert HOSTILE in json.loads(cli("shapes", "odd.onnx", "--json").out)
    planned = json.loads(cli("plan", "odd.onnx", "--dim", f"{HOSTILE}=2", "--json").out)
    assert planned["jobs"][0]["variants"][0]["dims"] == {HOSTILE: 2}
    spelt_out = r"[red]é\x1b[2J\x7f\x9b\u202e"
    assert cli("shapes", "odd.onnx").out.splitlines()[1].startswith(spelt_out + r"\n</b>: ")
    assert spelt_out in cli("plan", "odd.onnx", "--dim", "m=2").err


def test_init_writes_a_manifest_that_plans_and_fits_the_schema(cli):
    Path("my jobs").mkdir()
    assert cli("init", "model.onnx", "-o", "my jobs/é.yaml").status == 0
    manifest = yaml.safe_load(Path("my jobs/é.yaml").read_text())
    assert manifest["jobs"][0]["dims"] == {"batch": "dynamic"}
    jsonschema.validate(manifest, json.loads(cli("schema").out))
    assert cli("plan", "my jobs/é.yaml").status == 0


@pytest.mark.parametrize("name", ["taken.yaml", "jobs.txt", "jobs.json", "no/folder.yaml"])
def test_init_neither_overwrites_nor_writes_what_could_not_be_built(cli, name):
    Path("taken.yaml").write_text("mine")
    ran = cli("init", "model.onnx", "-o", name)
    assert ran.status == 2
    assert name in ran.err
    assert not Path(name).exists() or Path(name).read_text() == "mine"


def test_targets_and_version(cli):
    assert {"host", "aarch64", "cuda-sm_80"} <= {line.split()[0] for line in cli("targets").out.splitlines()}
    assert cli("--version").out == f"compile-farm {farm.__version__}\n"


def test_cache_upkeep(cli, built):
    entries = json.loads(cli("cache", "stats", "--json").out)["entries"]
    assert f": {entries} entries, " in cli("cache", "stats").out
    assert cli("cache", "verify").status == 0
    max(filter(Path.is_file, Path("cache").rglob("*")), key=lambda path: path.stat().st_size).write_text("x")
    assert cli("cache", "verify").status == 1
    assert "removed: " in cli("cache", "verify", "--repair").out
    assert cli("cache", "prune").out.startswith("removed 0 entries")
    assert json.loads(cli("cache", "prune", "--max-size", "0", "--json").out)["removed"] == entries - 1
