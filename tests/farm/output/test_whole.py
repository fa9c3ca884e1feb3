"""Bundles and exports appear whole, through a kill or a power cut."""

import concurrent.futures
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import farm
from farm.output import renaming, staging
from tests.farm.output.test_users_files import build, save
from tests.releases.stored import SECOND

OLD, NEW = SECOND / "build/lengths", SECOND / "build/pair"
KILLED_AT_EACH_CHANGE = """
import itertools, os, shutil, sys
import farm
from farm.output import export, renaming

def dying(call):
    def counted(*arguments, **keywords):
        if next(changes) == moment:
            os._exit(9)
        return call(*arguments, **keywords)
    return counted

for moment in itertools.count():
    shutil.copytree("before", f"after/{moment}")
    if not os.fork():
        changes = itertools.count()
        for name in ("rename", "unlink", "rmdir", "link", "fsync"):
            setattr(os, name, dying(getattr(os, name)))
        renaming._renameat2 = dying(renaming._renameat2)
        farm.export(sys.argv[1], f"after/{moment}/out")
        os._exit(0)
    if not os.wait()[1]:
        break
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {(str(path.relative_to(folder)), path.read_bytes()) for path in files}


@pytest.mark.parametrize("mine", ["notes.txt", "data/notes.txt"], ids=["swapped", "file by file"])
def test_a_killed_export_leaves_one_version_and_the_next_one_tidies_up(mine):
    for name, bundle in (("before", OLD), ("new", NEW), ("third", SECOND / "build/noisy")):
        farm.export(bundle, f"{name}/out", all_variants=bundle == OLD)
        Path(name, "out", mine).parent.mkdir(exist_ok=True)
        Path(name, "out", mine).write_text("mine")
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_CHANGE, NEW], check=True)
    versions, seen = [contents("before/out"), contents("new/out")], set()
    for folder in Path("after").iterdir():
        left = {each for each in contents(folder / "out") if not each[0].startswith(".farm-")}
        assert (mine, b"mine") in left
        assert any(left <= version for version in versions)
        if left in versions:
            seen.add(versions.index(left))
        else:  # Then no flag file names a file that is missing.
            assert "/" in mine
            assert all(left >= {f for f in v if ".flags" not in f[0]} for v in versions if flags(left) & v)
        farm.export(SECOND / "build/noisy", folder / "out")
        assert contents(folder) == contents("third")
        assert os.listdir(folder) == ["out"]  # noqa: PTH208
    assert seen == {0, 1}


def flags(files):
    return {each for each in files if each[0].endswith(".flags")}


def test_exports_into_one_folder_take_turns():
    for name, bundle in (("old", OLD), ("new", NEW)):
        farm.export(bundle, name, all_variants=True)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda it: farm.export(it, "both/out", all_variants=True), [OLD, NEW] * 4))
    assert contents("both/out") in (contents("old"), contents("new"))
    assert os.listdir("both") == ["out"]  # noqa: PTH208


def test_a_program_that_works_in_the_folder_sees_the_new_export(monkeypatch):
    farm.export(OLD, "out", all_variants=True)
    monkeypatch.chdir("out")
    assert farm.export(NEW, ".").is_file()


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a second user")
def test_what_another_user_left_in_a_shared_folder_is_not_followed(monkeypatch):
    Path().chmod(0o1777)
    with monkeypatch.context() as patch:
        patch.setattr(staging.Stage, "clear", lambda _: None)
        farm.export(NEW, "out")
    (stage,) = Path().glob(".farm-*")
    os.chown(stage, 4321, -1)
    with pytest.raises(farm.UsageError, match="is another user's"):
        farm.export(NEW, "out")


@pytest.mark.parametrize("product", ["bundle", "export"])
def test_all_is_on_the_disk_before_the_swap_and_the_swap_after_it(monkeypatch, product):
    def make(second):
        if product == "bundle":
            return build(save(op="Abs" if second else "Neg"))
        return farm.export(NEW if second else OLD, "build/model", all_variants=True)

    make(second=False)
    events, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(
        staging, "exchange", lambda *paths: events.append("swap") or renaming.exchange(*paths)
    )
    make(second=True)
    place = Path("build/model")
    before = set(itertools.takewhile(lambda event: event != "swap", events))
    assert before >= {path.stat().st_ino for path in (place, *place.iterdir())}
    assert place.parent.stat().st_ino in events[events.index("swap") :]
