"""What the test of the weights' checksum adds to the time to a first answer.

python -m benchmarks.checksum BUNDLE...
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from farm.measuring.workloads import workloads
from farm_runtime.bundle.files import BundleFiles

_RUNS = 9
_FIRST_ANSWER = """
import json, sys, time
import numpy as np
feeds, start = dict(np.load(sys.argv[2])), time.perf_counter()
from farm_runtime import InferenceSession, load
from farm_runtime.bundle.files import BundleFiles
imported, test, spent = time.perf_counter(), BundleFiles._test_weights, []

def timed(files):
    before = time.perf_counter()
    test(files)
    spent.append(time.perf_counter() - before)

BundleFiles._test_weights = timed
load(sys.argv[1]).run(None, feeds)
print(json.dumps([imported - start, time.perf_counter() - imported - sum(spent), sum(spent)]))
"""


def row(bundle: Path) -> str:
    """Each run is a new process, with the files in the page cache."""
    files = BundleFiles(bundle)
    with tempfile.NamedTemporaryFile(suffix=".npz") as sample:
        np.savez(sample.name, **workloads(files, None, {}, None)[0].feeds)
        command = [sys.executable, "-c", _FIRST_ANSWER, str(bundle), sample.name]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(_RUNS)]
    importing, rest, testing = map(statistics.median, zip(*runs, strict=True))
    return (
        f"| {files.index.name} | {files.index.weights_length / 1e6:.0f} MB | {1e3 * importing:.0f} ms"
        f" | {1e3 * rest:.0f} ms | {1e3 * testing:.0f} ms | {testing / (importing + rest):.0%} | {testing / rest:.0%} |"
    )


if __name__ == "__main__":
    print("| Bundle | Weights | Imports | Load and first call | Checksum | Adds | Imports aside |")
    print("|---" * 7 + "|")
    for path in sys.argv[1:]:
        print(row(Path(path)), flush=True)
