"""A build removes and overwrites only what a build wrote."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from farm.output import renaming, staging
from farm.output.folder import OutputFolder
from tests.harness.building import parse
from tests.harness.fake_worker import FakeWorker, fails
from tests.harness.faults import unshare
from tests.releases.stored import RELEASED

X = np.arange(4, dtype=np.float32)
BUNDLE = {"bundle.json", "clusters.json", "shards.msgpack", "weights.irpa"}


@pytest.fixture(params=["exchanging", "as on NFS"])
def any_file_system(request, monkeypatch):
    if request.param == "as on NFS":
        monkeypatch.setattr(renaming, "_renameat2", lambda *_: False)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path="model.onnx", op="Neg"):
    onnx.save(parse(f"g (float[4] x) => (float[4] y) {{ y = {op}(x) }}"), path)
    return Path(path)


def build(model=None, output="build", heard=None, **options):
    """The scripted compiler refuses every shard, so each build leaves a reproducer, and compiles nothing."""
    files = {"reproduce.sh": b'#!/bin/sh\nset -e\ncd "$(dirname "$0")"\n', "shard.onnx": b"graph"}
    with FakeWorker(lambda _: fails("refused", reproducer=files)).in_place():
        report = farm.build(
            model or save(),
            output=output,
            cache="cache",
            options={"min_cluster_size": 1, **options},
            listener=None if heard is None else heard.append,
            verbose=True,
        )
    assert report.ok, report.jobs[0].error
    return report.jobs[0]


def plant(*names, content=None):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(content or f"my {name}")
    return {name: Path(name).read_text() for name in names}


def assert_kept(planted):
    assert {name: Path(name).read_text() for name in planted} == planted


def assert_computes(bundle, expected):
    np.testing.assert_array_equal(farm.load(bundle).run(None, {"x": X})[0], expected)
    assert not any(Path().rglob(".farm-*")) and not any(Path().rglob("building-" + "?" * 16))


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def test_files_in_a_bundles_folder_stay(any_file_system):
    build()
    own = ("tokenizer.json", ".hidden", "data/deep/a.txt", "0123456789abcdef.vmfb", "bundle.json.bak")
    planted = plant(*(f"build/model/{name}" for name in own))
    Path("build/model/link").symlink_to("nowhere")
    Path("build/model").chmod(0o750)
    build(save(op="Abs"))
    assert_computes("build/model", X)
    assert_kept(planted)
    assert Path("build/model/link").readlink() == Path("nowhere")
    assert Path("build/model").stat().st_mode & 0o777 == 0o750


def test_a_model_saved_an_instant_before_its_build_counts_as_unchanged(monkeypatch):
    build()
    monkeypatch.setattr("farm.model.stamp._FINE_TICK", 10**9)
    model = save("other.onnx")
    assert not build(model).unchanged
    assert build(model).unchanged


def test_a_model_that_lies_in_its_bundles_folder_stays_and_counts_as_unchanged():
    build()
    model = save("build/model/model.onnx", "Abs")
    content = model.read_bytes()
    assert not build(model).unchanged
    assert model.read_bytes() == content
    assert build(model).unchanged


@pytest.mark.parametrize("was_built", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model/model.onnx", None),
        ("model/bundle.json", '{"format": 1, "name": "model", "variants": []}'),
        ("model/bundle.json", "not even JSON"),
        ("model/weights.irpa", None),
        ("model/clusters.json", "[]"),
        ("model", None),
        ("report.html", "<!doctype html><title>Build report</title>"),
        ("report.json", '{"format": 1, "version": "2"}'),
        ("trace.json", '{"traceEvents": []}'),
    ],
)
def test_a_file_in_the_way_refuses_the_build(name, content, was_built):
    if was_built:
        build(output=".")
        shutil.rmtree("model")
    planted = plant(name, content=content)
    with pytest.raises(farm.UsageError, match=f"{name.partition('/')[0]} .*move it"):
        build(output=".")
    assert_kept(planted)


def test_a_users_own_index_or_link_in_a_built_bundle_refuses_the_build():
    build()
    Path("build/model/weights.irpa").rename("mine.irpa")
    Path("build/model/weights.irpa").symlink_to("../../mine.irpa")
    with pytest.raises(farm.UsageError, match=r"weights\.irpa was not written by a build"):
        build()
    planted = plant("build/model/bundle.json", content='{"mine": true}')
    with pytest.raises(farm.UsageError, match="is not a bundle"):
        build()
    assert_kept(planted)


@pytest.mark.parametrize("name", sorted(BUNDLE))
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:20])])
def test_a_damaged_copy_of_a_bundle_is_still_the_builds_own(name, damage):
    model = save()
    build(model)
    shutil.copytree("build", "copy")
    damage(Path("copy/model", name))
    assert not build(model, output="copy").unchanged
    assert_computes("copy/model", -X)


@pytest.mark.parametrize("with_receipts", [False, True])
def test_the_first_releases_folder_is_rebuilt_in_place(with_receipts):
    shutil.copytree(RELEASED / "build", "build", ignore=None if with_receipts else lambda *_: [".farm"])
    (reproducer,), dumps = Path("build/reproducers/rejected").iterdir(), Path("build/ir/rejected/0-x86-64")
    planted = plant("build/lookup/vocab.txt", reproducer / "notes.txt", dumps / "driver/09-mine.txt")
    plant("build/.farm/building-0123456789abcdef/0123456789abcdef/weights.irpa")
    for name in ("lookup", "rejected"):
        build(save(f"{name}.onnx"), opt_out="*", dump_pass_ir=True)
        assert_computes(f"build/{name}", -X)
    assert names("build/lookup") == {*BUNDLE, "vocab.txt"}
    assert names(reproducer) == {"notes.txt"}
    assert [path.name for path in dumps.rglob("*.*")] == ["09-mine.txt"]
    assert_kept(planted)


def test_reproducers_and_dumps_come_and_go_among_a_users_files(any_file_system):
    planted = plant("reproducers/model/notes.txt", "reproducers/model/a/shard.onnx", "ir/model/0-host/x.txt")
    build(output=".", dump_pass_ir=True)
    (script,) = Path("reproducers").rglob("reproduce.sh")
    assert os.access(script, os.X_OK)
    planted |= plant(script, next(Path("ir").rglob("00-*")))
    heard = []
    build(output=".", dump_pass_ir=True, heard=heard)
    assert any("did not write" in getattr(event, "message", "") for event in heard)
    build(output=".", opt_out="*")
    assert_kept(planted)
    assert names(script.parent) == {"reproduce.sh"}


def test_a_jobs_folder_of_reproducers_goes_with_the_last_of_them():
    build()
    build(opt_out="*")
    assert not Path("build/reproducers/model").exists()


def test_files_in_the_builds_own_folder_stay():
    own = ("lock", "model.receipt", "model.reproducers", "building-plans/a", "building-0123456789abcdef/a")
    planted = plant(*(f"build/.farm/{name}" for name in own))
    build()
    build()
    assert_kept(planted)


@pytest.mark.parametrize("target", ["an empty folder", "nothing yet", "a bundle"])
def test_a_bundle_goes_where_its_link_points(target, any_file_system):
    Path("build").mkdir()
    Path("build/model").symlink_to("../elsewhere/model")
    if target == "a bundle":
        build(save(op="Abs"), output="elsewhere")
    elif target == "an empty folder":
        Path("elsewhere/model").mkdir(parents=True)
    build()
    assert Path("build/model").is_symlink()
    assert_computes("elsewhere/model", -X)


def test_a_link_to_a_users_folder_or_to_itself_refuses_the_build():
    planted = plant("mine/notes.txt")
    Path("build").mkdir()
    for target in ("../mine", "../mine/notes.txt", "model", "."):
        Path("build/model").symlink_to(target)
        with pytest.raises(farm.UsageError, match="is not a bundle"):
            build()
        Path("build/model").unlink()
    assert_kept(planted)


def test_places_on_other_file_systems():
    """A link into one, a link to its root, the place as a mount point, and a mount point within the bundle."""
    script = """
import os, subprocess
from tests.farm.output.test_users_files import *
def mount(folder):
    os.makedirs(folder)
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
for folder in ("disk", "root", "c/model"):
    mount(folder)
for output, target in (("a", "../disk/model"), ("b", "../root")):
    os.mkdir(output)
    os.symlink(target, f"{output}/model")
for output in "abcd":
    build(output=output)
    if output == "d":
        mount("d/model/data")
    planted = plant(f"{output}/model/data/vocab.txt")
    build(save(op="Abs"), output=output)
    assert_computes(f"{output}/model", X)
    assert_kept(planted)
    assert names(f"{output}/model") == {*BUNDLE, "data"}
assert os.path.islink("a/model") and os.path.islink("b/model")
"""
    root = Path(__file__).parents[3]
    environment = {**os.environ, "PYTHONPATH": f"{root}:{root / 'runtime'}"}
    subprocess.run([*unshare("--mount"), sys.executable, "-c", script], check=True, env=environment)


def before_the_exchange(monkeypatch, module, action):
    real = module.exchange

    def exchange(private, place):
        if action(place):
            monkeypatch.setattr(module, "exchange", real)
        real(private, place)

    monkeypatch.setattr(module, "exchange", exchange)


def test_a_folder_that_takes_the_bundles_place_at_the_last_moment_stays(monkeypatch, any_file_system):
    build()
    planted = plant("mine/bundle.json", "mine/weights.irpa")
    before_the_exchange(
        monkeypatch, staging, lambda place: (shutil.rmtree(place), Path("mine").rename(place))
    )
    with pytest.raises(farm.UsageError, match="is not a bundle"):
        build(save(op="Abs"))
    Path("build/model").rename("mine")
    assert_kept(planted)


def test_files_that_are_added_or_saved_at_the_last_moment_stay(monkeypatch, any_file_system):
    build()
    plant("build/model/saved", content="first")

    def meddle(place):
        (place / "saved").unlink()
        return plant(place / "saved", place / "added", content="second")

    before_the_exchange(monkeypatch, staging, meddle)
    build(save(op="Abs"))
    assert Path("build/model/added").read_text() == "second"
    assert {path.read_text() for path in Path("build/model").glob("saved*")} == {"first", "second"}


def test_a_file_that_is_saved_while_a_mount_points_files_are_replaced_stays(monkeypatch):
    build()
    monkeypatch.setattr(
        staging.Stage, "_swap", lambda *_: not plant("build/model/weights.irpa", content="mine")
    )
    build(save(op="Abs"))
    assert_computes("build/model", X)
    assert Path("build/model/weights.irpa.kept").read_text() == "mine"


def test_a_page_that_takes_the_reports_place_at_the_last_moment_stays(monkeypatch, any_file_system):
    build()
    before_the_exchange(
        monkeypatch, renaming, lambda place: place.name == "report.html" and plant(place, content="mine")
    )
    with pytest.raises(farm.UsageError, match=r"report\.html was not written by a build"):
        build()
    assert Path("build/report.html").read_text() == "mine"


@pytest.mark.parametrize(("linked", "moment"), [(False, 0), (False, 1), (True, 2), (True, 3)])
def test_the_next_build_returns_what_a_killed_one_had_moved(linked, moment):
    """Killed before each of the swap's renames, on a file system that needs three, and after the last."""
    build(output="elsewhere" if linked else "build")
    if linked:
        Path("build").mkdir()
        Path("build/model").symlink_to("../elsewhere/model")
    planted = plant("build/model/vocab.txt", "build/model/data/a.txt")
    script = f"""
import os, shutil, pathlib
from farm.output import folder, renaming, staging
renames, rename = iter(range({moment})), os.rename
def dying(*paths):
    if next(renames, None) is None:
        os._exit(9)
    rename(*paths)
os.rename, renaming._renameat2 = dying, lambda *_: False
with folder.OutputFolder(pathlib.Path("build").absolute()) as output, output.staging("model") as stage:
    for name in {sorted(BUNDLE)}:
        shutil.copy(f"build/model/{{name}}", stage.folder)
    output.publish(stage, "model", "", None)
"""
    root = Path(__file__).parents[3]
    environment = {**os.environ, "PYTHONPATH": f"{root}:{root / 'runtime'}"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 9
    build(save(op="Abs"))
    assert_computes("build/model", X)
    assert_kept(planted)


def test_no_file_is_lost_or_missed_by_a_program_that_works_beside_the_swaps():
    build()
    shutil.copytree("build/model", "pristine")
    vocabulary, written, done, missed = plant("build/model/vocab.txt"), {}, threading.Event(), []

    def work():
        while not done.is_set():
            name = f"build/model/{len(written)}.txt"
            with contextlib.suppress(FileNotFoundError):  # It is told so, if the old folder has just gone.
                if len(written) < 300:
                    Path(name).write_text(name)
                    written[name] = name
            # One look may enter the old folder just before it is emptied.
            if not Path("build/model/vocab.txt").exists() and not Path("build/model/vocab.txt").exists():
                missed.append(name)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        with OutputFolder(Path("build").absolute()) as output:
            for _ in range(10):
                with output.staging("model") as stage:
                    shutil.copytree("pristine", stage.folder, dirs_exist_ok=True)
                    output.publish(stage, "model", "", None)
    finally:
        done.set()
        worker.join()
    assert_kept(vocabulary | written)
    assert written and not missed
