"""`farm clean` removes what builds wrote for jobs that are gone, and nothing else."""

import shutil
from pathlib import Path

import onnx
import pytest

import farm
from tests.farm.output.test_users_files import build, save


def files(folder="build"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def clean(cli):
    """Jobs `old` and `kept` each have a bundle, a reproducer and dumps. The manifest has only `kept`."""
    for name in ("old", "kept"):
        build(save(f"{name}.onnx"), dump_pass_ir=True)
    Path("farm.yaml").write_text("jobs: [{name: kept, model: not-on-this-machine.onnx}]")
    return lambda *arguments: cli("clean", "farm.yaml", *arguments)


def test_all_of_a_job_that_has_left_goes(clean):
    before = files()
    foreseen = clean("--dry-run").out
    assert files() == before
    ran = clean()
    assert (ran.status, ran.out) == (0, foreseen.replace("would remove", "removed"))
    assert [line.split()[1] for line in ran.out.splitlines()] == [
        "build/old",
        "build/reproducers/old",
        "build/ir/old",
    ]
    assert files() == {name: content for name, content in before.items() if "/old" not in name}
    assert not list(Path("build").rglob("old*"))
    assert clean().out == "nothing to remove\n"


def test_a_users_files_stay(clean):
    shutil.copytree("build/old", "build/backup")
    (script,) = Path("build/reproducers/old").rglob("reproduce.sh")
    script.write_text(script.read_text() + "echo mine\n")
    mine = [
        script,
        *map(Path, ("build/old/tokenizer.json", "build/old/0123456789abcdef.vmfb", "build/data/bundle.json")),
    ]
    for path in mine[1:]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    backup = files("build/backup")
    assert clean().out.count("your own stay there") == 2
    assert clean().out == "nothing to remove\n"
    assert {*files("build/old"), *files("build/reproducers/old"), *files("build/data")} == {*map(str, mine)}
    assert files("build/backup") == backup


def test_a_bundle_behind_a_link_stays(clean):
    Path("build/old").rename("deployed")
    Path("build/old").symlink_to("../deployed")
    assert "left build/old alone" in clean().out
    assert farm.load("build/old")


def test_a_bundle_that_a_current_job_links_to_stays(clean):
    Path("build/new").symlink_to("old")
    Path("other.yaml").write_text("jobs: [{name: new, model: m.onnx}]")
    assert clean("other.yaml").out == "nothing to remove\n"


def test_a_damaged_bundle_and_a_saved_model_go(clean):
    assert farm.build(onnx.load("old.onnx"), name="held", options={"opt_out": "*"}).ok
    Path("build/old/bundle.json").write_text("{")
    clean()
    assert [path for path in Path("build").rglob("*") if path.name.startswith(("old", "held"))] == []


@pytest.mark.parametrize("copy", ["build/backup", "build/versions/1"])
def test_a_saved_model_stays_while_a_copied_bundle_names_it(clean, copy):
    assert farm.build(onnx.load("old.onnx"), name="held", options={"opt_out": "*"}).ok
    shutil.copytree("build/held", copy)
    assert farm.build(onnx.load(save(op="Abs")), name="held", options={"opt_out": "*"}).ok
    assert len(list(Path("build/.farm/held.models").iterdir())) == 2
    clean()
    assert len(list(Path("build/.farm/held.models").iterdir())) == 1
    assert farm.verify(copy).ok
    shutil.rmtree(copy)
    clean()
    assert not Path("build/.farm/held.models").exists()


@pytest.mark.parametrize("arguments", [("build",), ("missing.yaml",), ("faulty.yaml",), ("-o", "nowhere")])
def test_a_mistake_removes_nothing(clean, arguments):
    Path("faulty.yaml").write_text("jobs: [{nmae: old, model: m.onnx}]")
    before = files()
    assert clean(*arguments).status == 2
    assert files() == before
