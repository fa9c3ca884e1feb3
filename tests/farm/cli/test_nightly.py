"""Runs the pipeline of docs/guide/nightly.md as it is printed: a good night, and then a bad one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.farm.cli.test_gates import state
from tests.test_docs import ROOT, blocks

FARM_WITH_SHORT_TIMING = f"""#!{sys.executable}
import sys
from farm.cli import main
if sys.argv[1] == "build":
    from farm.measuring import latency
    latency.SECONDS = 0.01
main()
"""


def test_the_pipeline(built, tmp_path):
    for block in blocks(ROOT / "docs/guide/nightly.md"):
        for mark in block.marks:
            if mark.startswith("save="):
                Path(mark.removeprefix("save=")).write_text(block.code)
    shutil.copytree("cache", "state/cache")
    Path("bin").mkdir()
    Path("bin/farm").write_text(FARM_WITH_SHORT_TIMING)
    Path("bin/farm").chmod(0o755)
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def night():
        return subprocess.run(
            ["sh", "nightly.sh"], env=os.environ | {"PATH": path}, capture_output=True, text=True
        )

    good = night()
    assert good.returncode == 0, good.stderr
    report, bundle = Path("build/report.json").read_bytes(), state(built)
    assert Path("state/last-good.json").read_bytes() == report

    with Path("nightly.yaml").open("a") as manifest:
        manifest.write("options: {opt_out: '*'}\n")
    bad = night()
    assert bad.returncode == 1, bad.stderr
    summary = Path("summary.md").read_text()
    assert (
        "| **worse** | model | host batch=1 | fallback | nodes on onnxruntime went from 0 to 20;" in summary
    )
    assert "| latency | a call went from " in summary
    assert (Path("state/last-good.json").read_bytes(), state(built)) == (report, bundle)
