"""Identifies the files that decide a shard's code: the user's compiler, and those that the flags name."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from workers.host.file_digest import file_digest
from workers.iree_backend.mlir.tools import compiler_release
from workers.messages.results import SetupError

_MAX_FILES_IN_A_FOLDER = 10_000
_MAX_SCRIPT_BYTES = 1 << 16
_WRITES_A_FILE = re.compile(r"dump|print|output|reproducer|listing|export|splat|actions-to")
_PATH_START = re.compile(
    r"""(?<=[=,;\s"'])(?:(?:~|\.\.?)?/|[\w./-]+\.(?:mlir|mlirbc|bc|o|so|irpa)(?![\w./-]))"""
)
_PATH_END = re.compile(r"""[,;@})\s"']|$""")
_WORD = re.compile(r"""[^\s"'`;:|&<>()=]+""")
_QUOTED = re.compile(r"""(["'])(.+?)\1""")
_LIBRARY = re.compile(r"=> (/.+) \(0x")
_OF_THE_SYSTEM = re.compile(r"/(usr/)?(s?bin|lib(64)?)/")
_OF_A_COMPILER = re.compile(r"iree|mlir|llvm", re.IGNORECASE)


def identify(compiler: str | None, flags: Sequence[str]) -> dict[str, str]:
    """Ingredients for a key. They hold what is in the files, not where these lie."""
    ingredients = {"compiler": compiler_release()}
    try:
        if compiler:
            ingredients["compiler"] += f" {_digest(_parts_of(_executable(compiler)))}"
        if named := [file for flag in flags for path in _read_by(flag) for file in _files_at(path)]:
            ingredients["flag_files"] = _digest(named)
    except OSError as error:
        raise SetupError(
            f"cannot read {error.filename}, which the compiler needs: {error.strerror}"
        ) from None
    return ingredients


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(
        " ".join(f"{file.name!r} {file_digest(file)}" for file in files).encode()
    ).hexdigest()


def _executable(compiler: str) -> Path:
    if not os.path.isfile(compiler):  # noqa: PTH113
        raise SetupError(f'option "compiler": cannot read {compiler}: there is no such file')
    if not os.access(compiler, os.X_OK):
        raise SetupError(f'option "compiler": {compiler} is not executable')
    return Path(compiler).absolute()


def _read_by(flag: str) -> Iterator[Path]:
    """A path may stand anywhere in a value, as in `--flag=pipeline(pass{spec=/a/b.mlir@entry})`."""
    name = flag.partition("=")[0]
    if flag.startswith("@"):
        raise SetupError(
            f'"{flag}" names a file of flags, which no key could follow; give the flags themselves'
        )
    if _WRITES_A_FILE.search(name):
        return
    reached = 0
    for start in (match.start() for match in _PATH_START.finditer(flag)):
        if start < reached:
            continue
        if flag[start] != "/":
            raise SetupError(f'"{flag}" needs an absolute path: the compiler runs in a folder of its own')
        texts = [flag[start : end.start()] for end in _PATH_END.finditer(flag, start)]
        found = next(filter(os.path.exists, reversed(texts)), None)
        if found is None:
            raise SetupError(f'"{name}" names {texts[0]}, which does not exist')
        reached = start + len(found)
        yield Path(found)


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return _parts_of(path) if path.is_file() else []
    files = []
    for folder, _, names in os.walk(path):
        files += [Path(folder, name) for name in names]
        if len(files) > _MAX_FILES_IN_A_FOLDER:
            raise SetupError(
                f"a compiler flag names {path}, which holds over {_MAX_FILES_IN_A_FOLDER:,} files"
            )
    return sorted(filter(Path.is_file, files))


def _parts_of(program: Path) -> list[Path]:
    """The file, with the libraries that it loads and the programs that it names, and theirs in turn.

    The system's own are left out, or no two machines would share a key.
    """
    parts = [program.resolve()]
    for part in parts:
        with part.open("rb") as file:
            head = file.read(_MAX_SCRIPT_BYTES)
        if head.startswith(b"\x7fELF"):
            needed = _libraries(part)
        else:
            needed = _named_in(os.fsdecode(head), part.parent) if head.startswith(b"#!") else []
        for path in (path.resolve() for path in needed):
            if path not in parts and (
                _OF_A_COMPILER.search(str(path)) or not _OF_THE_SYSTEM.match(str(path))
            ):
                parts.append(path)
    return parts


def _libraries(program: Path) -> list[Path]:
    listing = subprocess.run(["ldd", program], capture_output=True, check=False).stdout
    return [Path(path) for path in _LIBRARY.findall(os.fsdecode(listing))]


def _named_in(script: str, folder: Path) -> list[Path]:
    """Programs and IREE's library, by absolute path, beside the script, or on the PATH."""
    body = os.path.expandvars(script.partition("\n")[2])
    places: list[Path] = []
    for word in dict.fromkeys([*_WORD.findall(body), *(text for _, text in _QUOTED.findall(body))]):
        if "/" in word:  # What comes before its first slash may be code that gives the script's folder.
            places += [folder / os.path.expanduser(word), folder / word.partition("/")[2]]  # noqa: PTH111
        elif _OF_A_COMPILER.search(word) and (found := shutil.which(word)):
            places.append(Path(found))
    if "iree.compiler" in body:  # The `iree-compile` that pip writes.
        places += sorted(folder.parent.glob("lib*/python*/*-packages/iree/compiler/_mlir_libs/iree-compile"))
    libraries = [place / "libIREECompiler.so" for place in places]
    programs = [place for place in places if os.access(place, os.X_OK)]
    return list(filter(os.path.isfile, (*programs, *libraries)))
