"""A job's `expect`, as a user of the command line meets it. Limits on time are far from any machine's figure."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import farm
from farm.building.job.making import Making
from farm.compiling.driver_context import DriverContext
from farm.measuring import latency
from farm.reporting.text import share
from farm_runtime.engines.reference import Reference
from tests.harness.building import OTHER_CPU, parse
from tests.harness.layers import layered_model, sample_input
from tests.harness.local_workers import local_workers

NUMBER = r"[0-9.e+-]+"
ALL_FALL_BACK = ("--set", "opt_out=*")


@pytest.fixture
def build(cli, built, monkeypatch):
    """The model has new weights, so a build that passes replaces the bundle. `other.onnx` has the old ones."""
    monkeypatch.setattr(latency, "SECONDS", 0.01)
    Path("model.onnx").rename("other.onnx")
    model = layered_model()
    bias = model.graph.initializer[-1]
    bias.raw_data = (onnx.numpy_helper.to_array(bias) + 1).tobytes()
    onnx.save(model, "model.onnx")

    def run(*flags, source="model.onnx", **expect):
        gates = [f"--expect={key}={value}" for key, value in expect.items()]
        with local_workers():
            return cli("build", source, "--dim", "batch=1", *flags, *gates)

    return run


def state(bundle):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in bundle.iterdir()}


def variant(job=0):
    return json.loads(Path("build/report.json").read_text())["jobs"][job]["variants"][0]


def verdicts():
    return {gate["gate"]: gate["passed"] for gate in variant()["gates"]}


@pytest.mark.parametrize(
    ("flags", "expect"),
    [
        ((), {"max_fallback_nodes": 0, "allowed_fallback_ops": ""}),
        (ALL_FALL_BACK, {"max_fallback_nodes": 20, "allowed_fallback_ops": "softmax,M*,Add,Tanh"}),
        (
            (),
            {
                "tolerance": 1e-5,
                "max_relative_error": "0.01%",
                "min_cosine": 0.99999,
                "min_row_cosine": 0.99999,
            },
        ),
        ((), {"max_latency_ms": 1e6, "max_latency_ratio": 1e9}),
    ],
)
def test_a_job_that_passes_its_gates_replaces_its_bundle(build, built, flags, expect):
    before, ran = state(built), build(*flags, **expect)
    assert ran.status == 0, ran.err
    assert verdicts() == dict.fromkeys(expect, True)
    assert re.findall(r"passes (\w+):", ran.out) == list(expect)
    assert state(built) != before


@pytest.mark.parametrize(
    ("flags", "expect", "lines"),
    [
        (
            ALL_FALL_BACK,
            {"max_fallback_nodes": 19},
            [r"max_fallback_nodes: 20 nodes fall back \(4 MatMul, .*\), and the limit is 19$"],
        ),
        (
            ALL_FALL_BACK,
            {"allowed_fallback_ops": "M*,Add,Tanh"},
            [r"allowed_fallback_ops: 4 nodes fall back \(4 Softmax\), and only M\*, Add, Tanh may$"],
        ),
        (
            (),
            {"tolerance": 1e-5, "reference": "other.onnx"},
            [
                rf'tolerance: output "y" needs a tolerance of {NUMBER} against other.onnx, and the limit is 1e-05$'
            ],
        ),
        (
            (),
            {"min_cosine": 0.99999, "reference": "other.onnx"},
            [rf'min_cosine: output "y" has a cosine similarity of {NUMBER} .* the limit is 0.99999$'],
        ),
        (
            (),
            {"max_latency_ms": 1e-6, "max_latency_ratio": 1e-9, "threads": 1},
            [
                rf"max_latency_ms: a call takes {NUMBER} ms, and the limit is 1e-06 ms \(on 1 thread, for x \[1, 16",
                rf"max_latency_ratio: a call takes {NUMBER} times as long .* the limit is 1e-09 ",
            ],
        ),
    ],
)
def test_a_job_that_misses_a_gate_fails_and_leaves_its_bundle(build, built, flags, expect, lines):
    before, ran = state(built), build("--quiet", *flags, **expect)
    assert ran.status == 1
    for line in lines:
        assert re.search(f"variant host batch=1 misses {line}", ran.err, re.MULTILINE), ran.err
    assert list(verdicts().values()) == [False] * len(lines)
    assert state(built) == before
    assert [path.name for path in Path("build/.farm").iterdir() if path.is_dir()] == []


def test_gates_hold_when_nothing_has_changed(build, built):
    build(*ALL_FALL_BACK)
    assert "up to date" in build(*ALL_FALL_BACK).out
    before = state(built)
    ran = build(
        *ALL_FALL_BACK, max_fallback_nodes=0, tolerance=0, reference="other.onnx", max_latency_ms=1e-6
    )
    assert ran.status == 1
    assert verdicts() == {"max_fallback_nodes": False, "tolerance": False, "max_latency_ms": False}
    assert state(built) == before


def test_what_cannot_be_measured_here_does_not_pass(build, cli):
    ran = build("--target", OTHER_CPU, max_latency_ms=1e6, max_latency_ratio=1e9, tolerance=1, min_cosine=-1)
    assert ran.status == 1
    assert ran.err.count("it cannot be measured, because this machine cannot run the variant") == 4
    ran = build("--target", OTHER_CPU, "--bench")
    assert ran.status == 0
    assert f"warning: model: variant {OTHER_CPU} batch=1 was not timed" in ran.err
    build("--target", OTHER_CPU, "--target", "host")
    assert cli("verify", "build/model").status == 0
    assert cli("verify", "build/model", "--tolerance", 1).status == 1
    assert cli("verify", "build/model", "--tolerance", 1, "--target", "host").status == 0


def test_bench_records_latency_once_all_other_work_is_over(build, monkeypatch):
    happened = []

    def noting(holder, method):
        original = getattr(holder, method)

        async def noted(self, *arguments, **keywords):
            happened.append(method)
            result = await original(self, *arguments, **keywords)
            happened.append(f"end of {method}")
            return result

        monkeypatch.setattr(holder, method, noted)

    noting(Making, "_write"), noting(Making, "_time"), noting(DriverContext, "close")
    # More jobs wait than may be open at once. Only one is really timed, which keeps this short.
    jobs = [{"name": f"copy{n}"} for n in range(6)]
    real = latency.Timer.time
    monkeypatch.setattr(
        latency.Timer,
        "time",
        lambda it, n: real(it, n) if it._files.index.name == "model" else (None, "skipped"),
    )
    Path("jobs.json").write_text(json.dumps({"defaults": {"model": "model.onnx"}, "jobs": [{}, *jobs]}))
    assert build("--bench", source="jobs.json").status == 0
    assert happened[14:] == ["close", "end of close", *["_time", "end of _time"] * 7]
    timed = variant()["latency"]
    assert variant()["gates"] == []
    assert min(timed["seconds"], timed["onnxruntime_seconds"], *timed["cluster_seconds"]) > 0
    assert len(timed["cluster_seconds"]) == len(variant()["graph"])
    assert timed["input_shapes"] == {"x": [1, 16]}


def test_a_plan_judges_fallback(build, cli):
    plan = ("plan", "model.onnx", "--dim", "batch=1", "--expect", "max_fallback_nodes=4")
    assert "passes max_fallback_nodes" in cli(*plan).out
    pending = cli(*plan, "--set", "opt_out=Softmax")
    assert (pending.status, "max_fallback_nodes" in pending.out) == (0, False)
    assert cli(*plan, *ALL_FALL_BACK).status == 1


def test_verify_gives_the_figures_that_numpy_does(build, cli, built):
    (ours,) = farm.load(built).run(None, {"x": sample_input()})
    (theirs,) = Reference("model.onnx").run({"x": sample_input()})
    cosine = (ours * theirs).sum() / np.linalg.norm(ours) / np.linalg.norm(theirs)
    relative = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    verify = ("verify", built, "-i", "in.npz", "--reference", "model.onnx")
    said = cli(*verify, "--tolerance", 0, "--min-cosine", 1).out
    tolerance = float(re.search(f"tolerance of ({NUMBER})", said)[1])
    assert float(re.search(f"similarity of ({NUMBER})", said)[1]) == pytest.approx(cosine, abs=1e-5)
    for factor, status in ((1.01, 0), (0.99, 1)):
        assert np.allclose(ours, theirs, tolerance * factor, tolerance * factor) == (status == 0)
        assert cli(*verify, "--tolerance", tolerance * factor).status == status
        assert cli(*verify, "--min-cosine", 1 - (1 - cosine) * factor).status == status
        assert cli(*verify, "--min-row-cosine", 1 - (1 - cosine) * factor).status == status
        assert cli(*verify, "--max-relative-error", relative * factor).status == status


def test_the_command_line_gives_samples_in_place_of_a_manifest_s(build):
    Path("jobs").mkdir()
    Path("jobs/farm.yaml").write_text("jobs: [{model: ../model.onnx, inputs: ../misnamed.npz}]")
    np.savez("misnamed.npz", z=sample_input())
    np.savez("more, larger.npz", x=sample_input() * 2)
    how = {"source": "jobs/farm.yaml", "max_relative_error": "1%"}
    ran = build("--input", "in.npz", "-i", "more, larger.npz", **how)
    assert (ran.status, verdicts()) == (0, {"max_relative_error": True}), ran.err
    for flags in (("-i", "in.npz", "-i", "misnamed.npz"), ("-i", "misnamed.npz", "-i", "in.npz"), ()):
        ran = build(*flags, **how)
        assert ran.status and "misnamed.npz" in ran.out + ran.err


def test_a_mix_of_precisions_needs_no_manifest(build):
    assert "--input FILE.npz" in build("--set", "precision=auto", max_relative_error="5%").err
    ran = build("--set", "precision=auto", "--input", "in.npz", max_relative_error="5%")
    assert (ran.status, verdicts()) == (0, {"max_relative_error": True}), ran.err


def test_a_lossy_build_shows_its_error_or_why_there_is_none(build):
    ran = build("--set", "precision=bf16", "--target", "host", "--target", OTHER_CPU)
    assert (ran.status, variant()["verified"], "agrees" in ran.out) == (0, None, False)
    assert "against the source model, on generated inputs, the relative error is " in ran.out
    assert "the error was not measured, because this machine cannot run the variant" in ran.out
    assert variant()["accuracy"]["relative_error"] < 0.01


def test_a_lossy_model_whose_inputs_cannot_be_generated_still_builds(build):
    onnx.save(parse("g (float[batch,6] x, int64[2] to) => (float[?,?] y) { y = Reshape(x, to) }"), "to.onnx")
    ran = build("--set", "precision=bf16", *ALL_FALL_BACK, source="to.onnx")
    assert ran.status == 0, ran.err
    assert "the error was not measured, because onnxruntime takes none of the generated inputs" in ran.out


def test_a_quantised_file_agrees_only_with_itself(build, cli):
    quantize_dynamic("model.onnx", "int8.onnx", weight_type=QuantType.QUInt8)
    alone = build("--verify", *ALL_FALL_BACK, source="int8.onnx").out
    assert re.search("agrees .* the source model, .* relative error is .* is itself quantised", alone)
    beside = build("--verify", *ALL_FALL_BACK, source="int8.onnx", reference="model.onnx", min_cosine=0).out
    error = variant()["accuracy"]["relative_error"]
    assert error > 1e-5 > variant()["verified"]["relative_error"]
    line = f"against model.onnx, on generated inputs, the relative error is {share(error)} "
    said = cli("verify", "build/int8", "--reference", "model.onnx", "--min-cosine", 0).out
    assert (line in beside, line in said, "agrees" in said) == (True, True, False)


def test_a_reference_may_take_floats_of_another_width(cli, built):
    model = layered_model()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f8"), tensor.name)
        )
    for end in (*model.graph.input, *model.graph.output):
        end.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    onnx.save(model, "double.onnx")
    assert farm.verify(built, reference=Path("double.onnx"), tolerance=1e-5).ok
    assert not farm.verify(built, reference="double.onnx", tolerance=1e-12).ok
    (missed,) = farm.verify(built, tolerance=1, outputs="Y").variants[0].gates
    assert (missed.passed, missed.detail.endswith('did you mean "y"?')) == (False, True)


@pytest.mark.parametrize(
    ("expect", "said"),
    [
        ("expect: {max_latency: 5}", 'unknown key "max_latency"; did you mean "max_latency_ms"?'),
        ("expect: {max_latency_ms: 5ms}", 'expect.max_latency_ms should be a valid number, not "5ms"'),
        ("expect: {tolerance: nan}", "should be a finite number"),
        ("expect: {max_relative_error: -2%}", "should be greater than or equal to 0"),
        ("expect: {max_relative_error: nan}", "should be a finite number"),
        ("expect: {max_relative_error: two%}", "should be a valid number"),
        ("expect: {min_cosine: 99}", "should be less than or equal to 1"),
        ("expect: {reference: model.onnx}", '"reference" needs a gate to judge by: tolerance, max_rel'),
        ("expect: {tolerance: 1, reference: modl.onnx}", 'does not exist; did you mean "model.onnx"?'),
        ("max_fallback_nodes: 0", 'is a gate; put it under "expect"'),
    ],
)
def test_a_faulty_gate_is_refused_at_its_line(cli, expect, said):
    Path("farm.yaml").write_text(f"jobs:\n  - model: model.onnx\n    {expect}\n")
    ran = cli("build", "farm.yaml")
    assert (ran.status, ran.err.startswith("error: farm.yaml:3: "), said in ran.err) == (2, True, True), (
        ran.err
    )


def test_gates_merge_key_by_key(cli):
    Path("sub").mkdir()
    Path("sub/farm.yaml").write_text(
        "defaults: {model: ../model.onnx, expect: {max_fallback_nodes: '3', tolerance: 1e-3, threads: 2}}\n"
        "jobs: [{expect: {tolerance: null, min_cosine: 0.9, reference: ../model.onnx}}]"
    )
    (job,) = farm.manifest.read_jobs("sub/farm.yaml", expect={"threads": None}).jobs
    assert job.expect.model_dump(exclude_none=True) == {
        "max_fallback_nodes": 3,
        "min_cosine": 0.9,
        "reference": job.model,
    }
