"""The public surface is a promise: it grows only on purpose, is documented, and never shrinks."""

import subprocess
import sys
import typing
from pathlib import Path

import pytest

import farm
from tests.farm.cli.surface import PINNED, commands, records, surface
from tests.harness.layers import sample_input

DOCS = Path(__file__).parents[3] / "docs" / "reference"


def test_nothing_promised_is_gone():
    assert set(PINNED.read_text().splitlines()) - set(surface()) == set()


def test_all_that_is_public_is_pinned():
    added = set(surface()) - set(PINNED.read_text().splitlines())
    assert not added, "to promise these for ever, run `python -m tests.farm.cli.surface`"


def test_all_that_is_public_is_documented():
    cli, python, report = ((DOCS / f"{page}.md").read_text() for page in ("cli", "python", "report"))
    flags = {
        flag for _, command in commands() for each in command.params for flag in each.opts if "-" in flag
    }
    assert [word for word in [*flags, *(name for name, _ in commands())] if word not in cli] == []
    events = [event.__name__ for event in typing.get_args(farm.events.Event)]
    assert [name for name in [*farm.__all__, *events] if name not in python] == []
    fields = {name for model in records(farm.Report) for name in model.model_fields}
    assert [name for name in fields if f"`{name}`" not in report] == []


def test_importing_farm_imports_no_library():
    script = "import farm, sys; farm.events.Notice; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"numpy", "pydantic", "typer", "ray"} & set(modules.split())
    with pytest.raises(AttributeError, match="Reprot"):
        farm.Reprot  # noqa: B018


def test_the_verbs_return_the_public_types_and_print_nothing(built, capfd):
    heard = []
    report = farm.build(Path("model.onnx"), dims={"batch": 1}, jobs="model", listener=heard.append)
    assert isinstance(report, farm.Report)
    kinds = [type(event).__name__ for event in heard]
    assert kinds == ["BuildStarted", "JobStarted", "ShardsFound", "ShardEnded", "JobEnded"]
    assert farm.plan("model.onnx", dims={"batch": [1]}, targets="host").cache_hits == 1
    assert isinstance(farm.load(built), farm.Session)
    for inputs in ("in.npz", {"x": sample_input()}, [Path("in.npz"), {"x": sample_input()}]):
        verification = farm.verify(built, inputs=inputs)
        assert isinstance(verification, farm.Verification)
        assert verification.ok
    assert capfd.readouterr() == ("", "")
