"""Copies of weights are no more open than what the user named."""

import contextlib
import os
from pathlib import Path

import onnx
import pytest

import farm
from farm.cli.summary import build_summary
from farm.model.access import Readers
from farm.model.unsaved import Unsaved
from farm.output.folder import OutputFolder
from farm.output.kept_models import KeptModels
from farm.output.weights import WeightArchive
from tests.farm.model.test_source import small_model
from tests.harness.building import command
from tests.releases.stored import SECOND


@pytest.fixture(autouse=True)
def usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def save(mode):
    onnx.save(small_model(), "model.onnx", save_as_external_data=True, location="data")
    Path("model.onnx").chmod(mode)


def build():
    report = farm.build("model.onnx", options={"opt_out": "*"}, cache="cache")
    return "\n".join(build_summary(report, Path("build")))


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o600, 0o600), (0o400, 0o600), (0o660, 0o640), (0o644, 0o644), (0o777, 0o644)]
)
def test_a_bundle_follows_its_model_and_the_summary_says_so(mode, expected):
    save(mode)
    for summary in (build(), build()):
        assert (f"have mode {expected:o}" in summary) == (expected != 0o644)
    assert "up to date" in summary
    assert modes("build/model") == {expected}


def test_a_bundle_follows_a_change_of_mode():
    save(0o644)
    for mode in (0o644, 0o600, 0o644):
        Path("model.onnx").chmod(mode)
        build()
        assert modes("build/model") == {mode}


def test_no_one_else_gets_at_the_weights_while_they_are_copied(monkeypatch):
    copy, seen = WeightArchive.copy_weights, []

    def watched(archive, path, cancelled):
        seen.append(path.parents[1].stat().st_mode & 0o777)
        copy(archive, path, cancelled)

    monkeypatch.setattr(WeightArchive, "copy_weights", watched)
    save(0o600)
    build()
    assert seen == [0o700]


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a second group")
@pytest.mark.parametrize("is_member", [True, False])
def test_only_the_models_own_group_gets_its_rights(monkeypatch, is_member):
    def refuse(*_):
        raise PermissionError

    save(0o640)
    os.chown("model.onnx", -1, 4321)
    if not is_member:
        monkeypatch.setattr(os, "chown", refuse)
    build()
    status = Path("build/model/weights.irpa").stat()
    assert (status.st_mode & 0o777, status.st_gid == 4321) == (0o640 if is_member else 0o600, is_member)


def test_a_converted_model_follows_its_source():
    save(0o600)
    model = Unsaved(
        "m.pt2", lambda path: onnx.save(small_model(), path), readers=Readers.of(Path("model.onnx"))
    )
    with OutputFolder(Path("build").absolute()) as output, contextlib.ExitStack() as held:
        assert modes(KeptModels(output, "model").keep(model, held).parent) == {0o600}


@pytest.mark.parametrize(
    ("name", "mode", "expected"), [("weights.irpa", 0o600, 0o600), (".", 0o750, 0o640), (".", 0o755, 0o644)]
)
def test_an_export_follows_its_bundle_and_the_command_says_so(name, mode, expected):
    Path("bundle").mkdir()
    for file in (SECOND / "build/pair").iterdir():
        Path("bundle", file.name).write_bytes(file.read_bytes())
    Path("bundle", name).chmod(mode)
    ran = command("export", "bundle", "-o", "out")
    assert (f"have mode {expected:o}" in ran.stderr) == (expected != 0o644)
    assert modes("out") == {expected}
