import json
import random

import pytest

from farm.manifest import read_jobs
from farm.manifest.sections import JobSection, Manifest
from farm_runtime.errors import UsageError


def test_every_problem_is_reported_at_once(refusal, tmp_path):
    text = """
        defaults: {options: {min_clustr_size: 3}}
        jobs:
          - name: a
            model: n.onnx
            dims: {batch: -1}
            targets:
              - host
              - vulcan
          - name: A
            model: m.onnx
            model: m.onnx
            input: sample.npz
          - inputs: sample.npz
        """
    assert refusal(text, options={"fule": 1}, only=["a", "A", "aa"]).splitlines() == [
        '--set: unknown option "fule"; did you mean "fuel"?',
        'no job "aa"; did you mean "A"?',
        'jobs.yaml:1: unknown option "min_clustr_size"; did you mean "min_cluster_size"?',
        f'jobs.yaml:4: model "{tmp_path}/n.onnx" does not exist; did you mean "m.onnx"?',
        'jobs.yaml:5: dims.batch should be a whole number from 0 up, or "dynamic", not "-1"',
        'jobs.yaml:8: unknown target "vulcan"; did you mean "vulkan"?',
        'jobs.yaml:9: duplicate job name "A": line 3 has "a"',
        'jobs.yaml:11: duplicate key "model", first on line 10',
        'jobs.yaml:12: unknown key "input"; did you mean "inputs"?',
        'jobs.yaml:13: this job needs a "model"',
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dims: {n: true}", 'a whole number (an input\'s value goes under "pins"), not "true"'),
        ("dims: {n: 1.5}", 'not "1.5"'),
        ("dims: {n: 99999999999999999999}", "should be a whole number"),
        ("dims: {n: []}", "dims.n is an empty list"),
        ("dims: [1, 2]", "dims should be a mapping"),
        ("variants: [{n: [[1]]}]", "not a list"),
        ("shapes: {x: [-1, 3]}", "or a name for the dim"),
        ("targets: []", "targets is an empty list"),
        ("inputs: other.npz", 'other.npz" does not exist'),
        ("inputs: .", "is not a file"),
        ("fuel: 3", '"fuel" is an option; put it under "options"'),
        ("options: {tuning: tun}", 'did you mean "tune"?'),
        ("options: {analysis_allowances: {reachabilty: 1}}", 'did you mean "reachability"?'),
        ("options: {min_cluster_size: 0}", "min_cluster_size should be greater than or equal to 1"),
        ("options: {memory_limit: lots}", "should be a size such as 512MiB"),
        (
            "options: {compiler_flags: --iree-llvmcpu-target-cpu=host}",
            "compiler_flags may not choose the device",
        ),
        ("options: {force: *Add}", "quote a text that starts with *"),
        ("<<: 3", "takes a mapping"),
        ("[a]: 3", "a key must be a name"),
        ('"\\e[31m": 1', 'unknown key "\\x1b[31m"'),
    ],
)
def test_one_bad_line_gives_one_message(refusal, line, message):
    (only,) = refusal(f"jobs:\n  - model: m.onnx\n    {line}\n").splitlines()
    assert only.startswith("jobs.yaml:3: ")
    assert message in only


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "jobs.yaml:1: a manifest is a mapping"),
        ("- model: m.onnx", "jobs.yaml:1: a manifest is a mapping"),
        ("job: [{model: m.onnx}]", 'did you mean "jobs"?'),
        ("jobs: []", "no jobs"),
        ("jobs: [m.onnx]", "expected keys such as model"),
        ("jobs: [null]", 'needs a "model"'),
        ("defaults: {model: m.onnx}\njobs: [{model: ''}]", 'jobs.yaml:2: this job needs a "model"'),
        ("jobs: [{name: a, model: [m.onnx]}]", "model should be a valid string"),
        ('jobs: [{model: m.onnx, options: {record_core: "~\\0"}}]', "NUL character"),
        ("jobs: [{model: 'hf://model.onnx'}]", "hf://owner/repo/file"),
        ("jobs: [{model: 'https://example.invalid/a/m.onnx'}]", "hf://owner/repo/file"),
        ("jobs: [{model: m.onnx}, {model: m.onnx}]", "duplicate job name"),
        ("jobs: [{model: m.onnx, name: é}, {model: m.onnx, name: E\u0301}]", "duplicate job name"),
        ("targets: host\njobs: [{model: m.onnx}]", 'put "targets" in a job, or under "defaults"'),
        ("defaults: {targets: hots}\njobs: [{model: m.onnx, targets: host}]", 'unknown target "hots"'),
        ("custom_targets: {Host: --iree-x}\njobs: [{model: m.onnx}]", 'already a target "Host"'),
        ("custom_targets: {../a: --iree-x}\njobs: [{model: m.onnx}]", "a target's name has"),
        ("format: 2\nlater: 1", "jobs.yaml:1: this release reads only manifests of format 1"),
        ("jobs:\n\t- model: m.onnx", "indent with spaces"),
        ("jobs: [{model: m.onnx}\n\nx: 1", "from line 1"),
        ("jobs: [{model: m.onnx}]\n---\njobs: []", "jobs.yaml:3: a second document"),
        ("jobs:\n- name: café\n".encode("cp1252"), "save the manifest as UTF-8"),
        ("```yaml\njobs: []", "at '```yaml'"),
        ("jobs: &a [*a]", 'no anchor "a"'),
    ],
)
def test_bad_manifests(refusal, text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "..",
        "../a",
        "/a",
        "a\\b",
        ".a",
        "a ",
        "Report.JSON",
        "ir",
        "reproducers",
        "a\0",
        "a\nb",
        "é" * 101,
    ],
)
def test_names_that_cannot_be_a_bundle(refusal, name):
    text = json.dumps({"jobs": [{"name": name, "model": "m.onnx"}]})
    assert "cannot name a bundle" in refusal(text, "jobs.json")


@pytest.mark.parametrize("escape", [r"\Ud83d\ude9c", r"\ud83d\Ude9c", r"\ud83d", r"\\ud83d\ude9c"])
def test_a_json_escape_that_is_no_character(refusal, escape):
    text = f'{{"jobs": [{{"name": "{escape}", "model": "m.onnx"}}]}}'
    assert refusal(text, "jobs.json").startswith("jobs.json:1: ")


@pytest.mark.parametrize("source", ["absent.yaml", "absent.onnx", "absent/m.onnx"])
def test_a_missing_source(read, source):
    with pytest.raises(UsageError, match=f'{source}" does not exist'):
        read_jobs(source)


def sizes(count):
    return list(range(count))


PAST_A_LIMIT = {
    "at most 8 MiB": lambda: "#" * (8 * 2**20 + 1),
    "nested more than 32 deep": lambda: "[" * 33 + "]" * 33,
    "nest": lambda: "[" * 100_000,
    "with aliases expanded": lambda: (
        "x-0: &a0 [1, 1]\n" + "".join(f"x-{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
    ),
    "more than 10,000 jobs": lambda: f"jobs: [{'{},' * 10_001}]",
    "defaults counted for each job": lambda: f"options: {{force: {sizes(1000)}}}\njobs: [{'{},' * 1000}]",
    "more than 1,024 variants": lambda: json.dumps(
        {"jobs": {"model": "m.onnx", "dims": {f"d{i}": sizes(9) for i in range(30)}}}
    ),
    "more than 100,000 variants": lambda: json.dumps(
        {
            "defaults": {"model": "m.onnx", "dims": {"a": sizes(32), "b": sizes(32)}},
            "jobs": [{"name": f"j{i}"} for i in range(100)],
        }
    ),
    "and more": lambda: f"jobs: [{{{', '.join(f'key{i}: 1' for i in range(500))}}}]",
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_limits(refusal, message):
    assert message in refusal(PAST_A_LIMIT[message]())


def test_any_value_in_any_place_is_read_or_refused(read):
    keys = [*Manifest.model_fields, *JobSection.model_fields, "force", "scopes", "fuel", "n"]
    scalars = [None, "", "m.onnx", "host", "dynamic", 0, -1, 1.5, True, "\0", "~nobody/x", "x" * 5000]
    rng = random.Random(0)

    def value(depth):
        match rng.randrange(3) if depth else 0:
            case 0:
                return rng.choice(scalars)
            case 1:
                return [value(depth - 1) for _ in range(rng.randrange(3))]
        return {rng.choice(keys): value(depth - 1) for _ in range(rng.randrange(3))}

    outcomes = set()
    for _ in range(1000):
        manifest = {"jobs": [{"model": "m.onnx"}], "defaults": {}}
        rng.choice([manifest, manifest["defaults"], manifest["jobs"][0]])[rng.choice(keys)] = value(3)
        try:
            jobs = read(json.dumps(manifest), "jobs.json")
        except UsageError as error:
            assert str(error).startswith("jobs.json:1: ")
            outcomes.add("refused")
        else:
            assert jobs
            assert all(job.model and job.bindings and job.targets for job in jobs)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
