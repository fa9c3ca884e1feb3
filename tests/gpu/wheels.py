"""The runtime's wheels for several releases of Python, merged into one archive.

A compiled module has its Python's release in its file's name, so all can lie in one folder. Most of each wheel is the
same for every release: apart, the wheels of two would be over 70 MB.
"""

import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RUNTIME = Path(__file__).parents[2] / "runtime"
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")
_NEVER_IMPORTED = re.compile(r"/tests/|/_runtime_libs_tracy/|/_runtime_libs/iree-")


def merge_wheels(archive, pythons):
    """`pythons` starts with the oldest, which decides the packages' versions for all."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _pip("wheel", "--no-deps", "--wheel-dir", folder, RUNTIME)
        (runtime,) = folder.iterdir()
        _download(folder, pythons[0], runtime)
        pinned = ["==".join(each.name.split("-")[:2]) for each in folder.iterdir() if each != runtime]
        for python in pythons[1:]:
            _download(folder, python, "--no-deps", *pinned)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as merged:
            for path in sorted(folder.iterdir()):
                with zipfile.ZipFile(path) as wheel:
                    for member in sorted(set(wheel.namelist()) - set(merged.namelist())):
                        if not _NEVER_IMPORTED.search(member):
                            merged.writestr(member, wheel.read(member))


def _download(folder, python, *wanted):
    platforms = [f"--platform={each}_{platform.machine()}" for each in _PLATFORMS]
    _pip(
        "download", "--only-binary=:all:", f"--python-version={python}", *platforms, "--dest", folder, *wanted
    )


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)
