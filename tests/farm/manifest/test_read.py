import json
import subprocess
import sys
from pathlib import Path

import pytest

from farm.manifest import parse_dim_flags, parse_set_flags, read_jobs, starter_manifest
from farm.manifest.options import Options
from farm_runtime.errors import UsageError

PLAIN = "jobs:\n  - name: café\n    model: m.onnx\n    dims: {n: [8]}\n    targets: [host]\n"
AS_JSON = {"jobs": [{"name": "café", "model": "m.onnx", "dims": {"n": 8}}]}


def names(targets):
    return [target.name for target in targets]


def test_a_bare_job(read, tmp_path):
    (job,) = read("jobs: [{model: m.onnx}]")
    assert (job.name, job.model, job.bindings) == ("m", str(tmp_path / "m.onnx"), ({},))
    assert (names(job.targets), job.options, job.inputs, job.input_shapes) == (["host"], Options(), (), {})


def test_a_lone_model(read, tmp_path):
    batch = read_jobs("m.onnx", dims={"n": 0}, targets=["sm_80", "cuda-sm_80", "vulkan"])
    (job,) = batch.jobs
    assert not batch.from_manifest
    assert (job.name, job.model, job.bindings) == ("m", str(tmp_path / "m.onnx"), ({"n": 0},))
    assert names(job.targets) == ["cuda-sm_80", "vulkan"]
    assert (job.brief.where(), job.brief.where("n")) == ("", "--dim")
    assert read_jobs("hf://owner/repo/onnx/model.onnx").jobs[0].name == "model"


def test_a_linked_model_keeps_its_own_folder_and_name(read, tmp_path):
    Path("link.onnx").symlink_to("m.onnx")
    assert read_jobs("link.onnx").jobs[0].model == str(tmp_path / "link.onnx")


def test_lists_multiply_in_order_without_repeats(read):
    (job,) = read("jobs: [{model: m.onnx, dims: {a: [2, 0, 2], b: [5, dynamic]}}]")
    assert job.bindings == ({"a": 2, "b": 5}, {"a": 2}, {"a": 0, "b": 5}, {"a": 0})


def test_exact_variants_lie_over_dims(read):
    text = """
        jobs:
          - model: m.onnx
            dims: {batch: 1, past: 0}
            variants:
              - {tokens: [16, 32]}
              - {tokens: 1, past: dynamic}
              - {past: 0, tokens: 16}
        """
    assert read(text)[0].bindings == (
        {"batch": 1, "past": 0, "tokens": 16},
        {"batch": 1, "past": 0, "tokens": 32},
        {"batch": 1, "tokens": 1},
    )
    assert read(text, dims={"tokens": 4})[0].bindings == (
        {"batch": 1, "past": 0, "tokens": 4},
        {"batch": 1, "tokens": 4},
    )


def test_layers(read):
    text = """
        options: {min_cluster_size: 2, max_retries: 5, fuel: 9, scopes: {a: x*}}
        defaults:
          model: m.onnx
          dims: {batch: 1, n: 2}
          targets: vulkan
          options: {min_cluster_size: 3, force: Add}
        jobs:
          - name: first
          - name: second
            dims: {n: 3, batch: null}
            targets: sm_80
            options: {min_cluster_size: 7, fuel: null, force: [Mul], scopes: {b: y*}}
        """
    first, second = read(text, options={"max_retries": "1"})
    assert (first.bindings, second.bindings) == (({"batch": 1, "n": 2},), ({"n": 3},))
    assert (names(first.targets), names(second.targets)) == (["vulkan"], ["cuda-sm_80"])
    assert first.options == Options(
        min_cluster_size=3, max_retries=1, fuel=9, force=["Add"], scopes={"a": ["x*"]}
    )
    assert second.options == Options(
        min_cluster_size=7, max_retries=1, force=["Mul"], scopes={"a": ["x*"], "b": ["y*"]}
    )
    assert [names(job.targets) for job in read(text, targets=["host"])] == [["host"], ["host"]]


def test_where(read):
    text = """
        defaults:
          dims: {batch: 1}
        jobs:
          - model: m.onnx
            dims:
              height: 2
              width: 2
            variants:
              - {}
              - {depth: 3}
            shapes:
              image: [rows, 3, "224"]
        """
    (job,) = read(text, dims={"width": 9})
    assert job.input_shapes == {"image": ("rows", 3, 224)}
    lines = {None: 4, "other": 4, "batch": 2, "height": 6, "depth": 10, "image": 12, "rows": 12}
    assert {dim: job.brief.where(dim) for dim in lines} == {
        dim: f"jobs.yaml:{line}" for dim, line in lines.items()
    }
    assert job.brief.where("width") == "--dim"


def test_paths_start_from_the_manifest_or_from_home(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mes modèles.onnx").touch()
    text = "jobs: {model: ../mes modèles.onnx, inputs: ~/sample.npz, options: {record_core: cores.jsonl}}"
    (job,) = read(text, "sub/jobs.yml", targets=["vulkan"], options={"dump_ir_dir": "ir"})
    assert (job.model, job.inputs) == (str(tmp_path / "mes modèles.onnx"), (tmp_path / "sample.npz",))
    assert job.options.record_core == str(tmp_path / "sub" / "cores.jsonl")
    assert job.options.dump_ir_dir == str(tmp_path / "ir")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("jobs.yaml", PLAIN.encode("utf-8-sig")),
        ("jobs.yaml", PLAIN.encode("utf-16")),
        ("JOBS.YML", PLAIN.replace("\n", "  # why\r\n").encode()),
        ("jobs.yaml", f"---\nformat: 1\ndefaults:\n{PLAIN}...\n---\n"),
        ("jobs.yaml", "jobs: {name: café, model: m.onnx, dims: {n: '8'}, targets: HOST}"),
        ("jobs.yaml", "x-a: &a {name: b, dims: {n: 08}}\njobs: [{name: café, <<: [*a, {model: m.onnx}]}]"),
        ("jobs.json", json.dumps({"$schema": "schema.json", **AS_JSON}, indent="\t").encode()),
        ("jobs.json", json.dumps(AS_JSON).replace("8", "8.0")),
        ("jobs.json", json.dumps(AS_JSON, separators=(",", ":")).encode("utf-8-sig")),
    ],
)
def test_other_ways_to_write_the_same(read, file, text):
    assert read(text, file) == read(PLAIN)


@pytest.mark.parametrize("name", ["2024", "no", "1.10", "2024-01-01"])
def test_a_name_is_text_whatever_it_looks_like(read, name):
    assert read(f"jobs: [{{name: {name}, model: m.onnx}}]")[0].name == name


def test_json_escapes(read):
    assert read(json.dumps({"jobs": [{"name": "🚜", "model": "m.onnx"}]}), "jobs.json")[0].name == "🚜"


def test_choosing_jobs_needs_only_their_files(read):
    text = "jobs: [{name: a1, model: m.onnx}, {name: b, model: absent.onnx}, {name: 'a[2]', model: m.onnx}]"
    assert [job.name for job in read(text, only=["a[2]", "a?"])] == ["a1", "a[2]"]


def test_custom_targets(read):
    text = """
        custom_targets:
          a100: [--iree-hal-target-device=cuda, --iree-cuda-target=a100]
        jobs: [{model: m.onnx, targets: a100}]
        """
    (target,) = read(text)[0].targets
    assert (target.name, target.driver) == ("a100", "cuda")
    assert read(text, targets=["A100"])[0].targets == (target,)


def test_a_thousand_jobs(read):
    jobs = read(
        "jobs:\n" + "".join(f"- {{name: j{i}, model: m.onnx, dims: {{n: {i}}}}}\n" for i in range(1000))
    )
    assert [job.bindings for job in jobs] == [({"n": i},) for i in range(1000)]
    assert jobs[-1].brief.where() == "jobs.yaml:1001"


def test_dim_flags():
    assert parse_dim_flags(["a=1,2", "past + 1 = 0", "a=4"]) == {"a": (1, 2, 4), "past + 1": (0,)}


@pytest.mark.parametrize("flag", ["a", "=1", "a=", "a=-1", "a=1.5", "a=1,,2", "a=²"])
def test_bad_dim_flags(flag):
    with pytest.raises(UsageError, match=r"--dim: .* should be NAME=SIZE"):
        parse_dim_flags([flag])


def test_set_flags(read):
    flags = [
        "min-cluster-size=2",
        "check=false",
        "tuning=none",
        "fuel=none",
        "memory_limit=1KiB",
        "force=Add,Mul",
        "force=Sub",
        'opt_out=["Erf", Tanh]',
        "scopes.x=a*",
        "analysis_allowances.reachability=-1",
        "compiler_flags=--a=1,2 --b",
    ]
    (job,) = read("jobs: [{model: m.onnx, options: {fuel: 3}}]", options=parse_set_flags(flags))
    assert job.options == Options(
        min_cluster_size=2,
        check=False,
        memory_limit=1024,
        force=["Add", "Mul", "Sub"],
        opt_out=["Erf", "Tanh"],
        scopes={"x": ["a*"]},
        analysis_allowances={"reachability": -1},
        compiler_flags=["--a=1,2", "--b"],
    )


@pytest.mark.parametrize("flags", [["check"], ["=1"], ["scopes=a", "scopes.x=b"]])
def test_bad_set_flags(flags):
    with pytest.raises(UsageError, match=r"--set: .* should be OPTION=VALUE"):
        parse_set_flags(flags)


@pytest.mark.parametrize("name", ["m", "null", 'a: "b" #c', "né\u2028🚜"])
def test_a_starter_reads_back(read, tmp_path, name):
    Path(f"{name}.onnx").touch()
    text = starter_manifest(f"{name}.onnx", name, [name, "past + 1", name])
    (job,) = read(text.replace("dynamic", "3").encode())
    assert (job.name, job.model) == (name, str(tmp_path / f"{name}.onnx"))
    assert job.bindings == ({name: 3, "past + 1": 3},)
    assert read(text.encode())[0].bindings == ({},)


def test_the_common_path_imports_nothing_heavy_and_starts_no_process(read):
    read_jobs("m.onnx")
    program = """
import sys
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("started a process"))
from farm.cache import Cache
from farm.manifest import read_jobs
read_jobs("m.onnx")
Cache("cache", warn=print).is_empty()
print(*{"iree", "onnx", "numpy", "fsspec", "huggingface_hub", "yaml", "ray"} & sys.modules.keys())
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "\n", "")
