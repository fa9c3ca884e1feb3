"""A short run of each reader's fuzzer. `make fuzz-readers` runs each for ten minutes."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_input_gives_a_result_or_a_clear_error():
    done = subprocess.run(
        [sys.executable, "-m", "tests.readers", "model", "manifest", "bundle", "entry", "--inputs", "150"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT / "runtime")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    counts = re.findall(r"150 inputs: (\d+) read, (\d+) refused, 0 failed", done.stdout)
    assert len(counts) == 4 and all(int(count) >= 10 for pair in counts for count in pair), done.stdout
