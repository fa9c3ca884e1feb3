"""The versions in the keys follow the source that they stand for."""

import importlib
import sys
from pathlib import Path

import grimp
import pytest

from farm.compiling.keys import PLANNER
from workers import version
from workers.version import CHECKER, LOWERING, SOURCE_SUFFIXES, Sources

PACKAGES = ("farm", "farm_runtime", "passes", "workers")
DECIDES_NO_RESULT = Sources(("farm.dispatch", "farm.scheduling"))
"""These choose only where and when a task runs."""


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)


@pytest.mark.parametrize(
    ("root", "in_its_key"),
    [
        ("workers.tasks.compile_step", [LOWERING]),
        ("workers.tasks.shard_task", [LOWERING, CHECKER]),
        ("farm.building.plans.lookup", [LOWERING, CHECKER, PLANNER, DECIDES_NO_RESULT]),
    ],
)
def test_a_key_covers_all_that_its_maker_imports(imports, root, in_its_key):
    reached = {root, *imports.find_upstream_modules(root)}
    assert len(reached) > 20
    assert [name for name in sorted(reached) if not any(part.holds(name) for part in in_its_key)] == []


def test_every_file_that_a_part_could_read_is_digested():
    for package in PACKAGES:
        folder = Path(importlib.import_module(package).__path__[0])
        for file in folder.rglob("*.*"):
            name = ".".join(file.relative_to(folder.parent).parts)
            if file.is_file() and any(part.holds(name) for part in (LOWERING, CHECKER, PLANNER)):
                assert file.suffix in (*SOURCE_SUFFIXES, ".pyc", ".typed"), file


def test_a_digest_follows_its_files_and_nothing_else(tmp_path, monkeypatch):
    def digest(**files):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        for name, text in ({"__init__": "", "a": "x = 1\n", "left_out": ""} | files).items():
            (folder / "part").mkdir(parents=True, exist_ok=True)
            (folder / "part" / f"{name}.py").write_bytes(text.encode())
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            version._source_files.cache_clear()
            found = Sources(("part",), without=("part.left_out",)).digest
        del sys.modules["part"]
        return found

    assert digest() == digest(a="x = 1\r\n") == digest(left_out="y = 2")
    assert len({digest(), digest(a="x = 2\n"), digest(b=""), digest(a="", b="x = 1\n")}) == 4
