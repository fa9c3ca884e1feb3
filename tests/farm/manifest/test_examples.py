"""The docs, the example manifests and the schema say what the reader does."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from farm.manifest import limits, manifest_schema, read_jobs
from farm.manifest.options import Effect, Options

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/reference/manifests.md").read_text()
EXAMPLES = re.findall("```yaml\n(.*?)```", PAGE + (ROOT / "docs/reference/targets.md").read_text(), re.DOTALL)


def options_table() -> str:
    rows = ["| Option | Default | In keys | Meaning |", "|---|---|---|---|"]
    for name, field in Options.model_fields.items():
        default = "unset" if field.default is None else f"`{json.dumps(field.default)}`".replace('"', "")
        in_keys = "yes" if Effect.PLAN in field.metadata else "no"
        rows.append(f"| `{name}` | {default} | {in_keys} | {field.description} |")
    return "\n".join(rows) + "\n\n"


def test_the_options_table_is_current():
    assert options_table() in PAGE, f"docs/reference/manifests.md should have:\n{options_table()}"


def test_the_limits_are_stated():
    stated = {
        int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", PAGE.partition("## Limits")[2])
    }
    counts = {value for name, value in vars(limits).items() if name.startswith("MAX_")} - {limits.MAX_BYTES}
    assert {*counts, limits.MAX_BYTES // 2**20} <= stated


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_docs_examples_are_valid(read, text):
    for file in re.findall(r"(?<![/\w-])[\w-]+\.(?:onnx|npz)", text):
        Path(file).touch()
    assert read(text)
    jsonschema.validate(yaml.safe_load(text), manifest_schema())


@pytest.mark.parametrize(("name", "variants"), [("minilm", [1]), ("nightly", [2, 1, 1]), ("release", [12])])
def test_the_example_manifests(name, variants):
    path = ROOT / "jobs" / f"{name}.yaml"
    assert [len(job.bindings) * len(job.targets) for job in read_jobs(path).jobs] == variants
    jsonschema.validate(yaml.safe_load(path.read_text()), manifest_schema())


@pytest.mark.parametrize(
    "job", [{"modle": "m"}, {"dims": {"n": -1}}, {"options": {"fule": 1}}, {"targets": []}, {"inputs": [1]}]
)
def test_the_schema_refuses(job):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"jobs": [{"model": "m.onnx", **job}]}, manifest_schema())
