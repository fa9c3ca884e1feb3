"""What a key knows of the user's compiler, and of the files that flags name."""

import os
import shutil
from pathlib import Path

import pytest

from workers.host import file_digest
from workers.iree_backend.compile.toolchain import identify
from workers.iree_backend.mlir.tools import stock_compiler
from workers.messages.results import SetupError

LIBRARIES = "lib/python3.11/site-packages/iree/compiler/_mlir_libs"


@pytest.fixture
def install(tmp_path):
    """IREE's real launcher, which finds its library beside it. Any small library will do for that one."""
    folder = tmp_path / "my env" / LIBRARIES
    folder.mkdir(parents=True)
    shutil.copy(stock_compiler(), folder)
    shutil.copy(
        min(Path(stock_compiler()).parent.glob("*.so"), key=os.path.getsize), folder / "libIREECompiler.so"
    )
    return folder


def append_to(path):
    with path.open("ab") as file:
        file.write(b"\0")


@pytest.mark.parametrize(
    "wrapper",
    [
        None,
        '#!/bin/sh\nexec "{install}/iree-compile" "$@"',
        f'#!/bin/sh\nexec "$(dirname "$0")/../{LIBRARIES}/iree-compile" "$@"',
        '#!/bin/sh\nexec "$IREE_HOME/iree-compile" "$@"',
        '#!/bin/sh\nexec iree-compile "$@"',
        '#!/bin/sh\nLD_LIBRARY_PATH="{install}" exec /opt/launcher "$@"',
        "#!/usr/bin/python3\nfrom iree.compiler.tools.scripts.iree_compile.__main__ import main",
    ],
    ids=["binary", "absolute", "beside", "variable", "on-path", "library-path", "from-pip"],
)
def test_the_library_behind_a_compiler_is_in_its_identity(install, tmp_path, monkeypatch, wrapper):
    compiler = install / "iree-compile"
    monkeypatch.setenv("IREE_HOME", str(install))
    monkeypatch.setenv("PATH", f"{install}:{os.environ['PATH']}")
    if wrapper:
        compiler = tmp_path / "my env/bin/wrapper"
        compiler.parent.mkdir()
        compiler.write_text(wrapper.format(install=install))
        compiler.chmod(0o755)
    before = identify(str(compiler), ())
    assert identify(str(compiler), ()) == before
    append_to(install / "libIREECompiler.so")
    assert identify(str(compiler), ()) != before


def test_where_a_compiler_lies_is_not(install, tmp_path):
    copy = shutil.copytree(install, tmp_path / "elsewhere")
    (tmp_path / "link").symlink_to(install / "iree-compile")
    places = (install / "iree-compile", copy / "iree-compile", tmp_path / "link")
    assert len({identify(str(place), ())["compiler"] for place in places}) == 1


@pytest.mark.parametrize(
    "flag",
    [
        "--iree-codegen-tuning-spec-path={file}",
        "--iree-codegen-transform-dialect-library={file}@entry",
        "--iree-hal-substitute-executable-object=name={file}",
        "--iree-link-bitcode=/dev/null,{file}",
        "--iree-hal-substitute-executable-sources-from={folder}",
        "--iree-preprocessing-pass-pipeline=builtin.module(pass{{spec-path={file} other=1}})",
    ],
)
def test_a_file_that_a_flag_names_is_in_the_identity(tmp_path, flag):
    file = tmp_path / "a folder, (odd)" / "inner" / "spec.mlir"
    file.parent.mkdir(parents=True)
    file.write_text("module {}")
    flags = [flag.format(file=file, folder=file.parent.parent)]
    before = identify(None, flags)
    append_to(file)
    assert identify(None, flags) != before
    shutil.rmtree(file.parent.parent)
    with pytest.raises(SetupError, match="does not exist"):
        identify(None, flags)


def test_a_file_that_the_compiler_writes_is_not(tmp_path):
    flags = [f"--iree-hal-dump-executable-files-to={tmp_path}/new", "--iree-opt-level=O3"]
    assert identify(None, flags) == identify(None, ())


@pytest.mark.parametrize(
    "flag", ["@/flags", "--spec=./a", "--spec=specs/a.mlir", "--spec=../a.mlir", "--spec=~/a.mlir"]
)
def test_what_no_key_could_follow_is_refused(flag):
    with pytest.raises(SetupError, match=r"file of flags|absolute path"):
        identify(None, [flag])


def test_a_large_file_is_read_again_only_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(file_digest, "_SETTLED_SECONDS", -1)
    reads, read = [], file_digest._read_digest
    monkeypatch.setattr(file_digest, "_read_digest", lambda path: reads.append(path) or read(path))
    (library := tmp_path / "library").write_bytes(bytes(2 << 20))
    first = file_digest.file_digest(library)
    assert (file_digest.file_digest(library), len(reads)) == (first, 1)
    append_to(library)
    assert file_digest.file_digest(library) != first
