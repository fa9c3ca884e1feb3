"""What each further job costs the driver and its relay, here and at an earlier commit.

    python -m benchmarks.driver_cost [--against COMMIT]

The jobs are 30-layer decoders that share nothing: each has a file, a vocabulary and a length of its own. A small and a
large batch are built cold, and the difference in CPU time is divided by the difference in jobs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import yaml

from benchmarks.decoder import write_decoder

FIRST_RELEASE = "5b447a4"
_ROOT = Path(__file__).parent.parent
_LAYERS = 30
_FEW = 6

# It runs on both commits, so it names only what both have.
_MEASURED_BUILD = """
import importlib, json, os, resource, sys, time
import psutil
import farm
from farm.dispatch.dispatcher import Dispatcher

home = "farm.bundle.weights" if os.path.isdir(f"{farm.__path__[0]}/bundle") else "farm.output.weights"
archive, spent = importlib.import_module(home).WeightArchive, {"copying": 0.0}
copy, close = archive.copy_weights, Dispatcher.close

def timed_copy(*arguments):
    start = time.thread_time()
    copy(*arguments)
    spent["copying"] += time.thread_time() - start

async def measured_close(self):
    spent["relay"] = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    spent["linker"] = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    await close(self)

archive.copy_weights, Dispatcher.close = timed_copy, measured_close
report = farm.build(sys.argv[1], output="out", cache="cache")
assert report.ok and report.cache_hits == 0 and all(job.variants[0].fallback_nodes == 0 for job in report.jobs)
driver = time.process_time() - spent["copying"]
print(json.dumps({**spent, "driver": driver, "workers": report.core_usage.cpu_seconds}))
"""


@dataclass(frozen=True)
class Cost:
    """In seconds of CPU time."""

    driver: float
    relay: float
    linker: float
    """IREE's serialiser, where the driver runs it. It is not counted as the driver's."""
    workers: float
    copying: float
    """Of the weights, by the driver. It is not counted as the driver's either."""

    @property
    def own(self) -> float:
        return self.driver + self.relay

    def row(self, name: str) -> str:
        parts = (self.driver, self.relay, self.own, self.copying, self.linker, self.workers)
        return f"| {name} | {' | '.join(f'{1000 * seconds:,.0f} ms' for seconds in parts)} |"


def write_jobs(folder: Path, count: int) -> list[dict[str, object]]:
    return [
        {
            "name": f"job{n}",
            "model": str(
                write_decoder(folder / f"job{n}.onnx", _LAYERS, width=128, vocabulary=512 + n, seed=n)
            ),
            "dims": {"batch_size": 1, "sequence_length": 32 + n},
        }
        for n in range(count)
    ]


def further_job(checkout: Path, jobs: list[dict[str, object]], report: Path) -> Cost:
    """Leaves the large batch's report at `report`."""
    few, many = (astuple(_batch(checkout, batch, report)) for batch in (jobs[:_FEW], jobs))
    return Cost(*((more - less) / (len(jobs) - _FEW) for less, more in zip(few, many, strict=True)))


def _batch(checkout: Path, jobs: list[dict[str, object]], report: Path) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs.yaml").write_text(yaml.safe_dump({"jobs": jobs}))
        done = subprocess.run(
            [sys.executable, "-c", _MEASURED_BUILD, "jobs.yaml"],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'runtime'}"},
            stdout=subprocess.PIPE,
            check=True,
        )
        shutil.copy(Path(folder, "out/report.json"), report)
    return Cost(**json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", default=FIRST_RELEASE, metavar="COMMIT")
    parser.add_argument("--jobs", type=int, default=30, help=f"in the large batch; the small one has {_FEW}")
    parser.add_argument(
        "--keep", type=Path, help="a folder to write report.json and job-ms in, for benchmarks.scheduling"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as scratch:
        earlier = Path(scratch, "earlier")
        earlier.mkdir()
        archive = subprocess.run(
            ["git", "archive", arguments.against], cwd=_ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        jobs = write_jobs(Path(scratch), arguments.jobs)
        keep = arguments.keep or Path(scratch)
        keep.mkdir(parents=True, exist_ok=True)
        before, now = (further_job(checkout, jobs, keep / "report.json") for checkout in (earlier, _ROOT))
        (keep / "job-ms").write_text(f"{1000 * (now.own + now.copying):.0f}")
    print("| Each further job | Driver | Relay | Both | Copying weights | Linker on the driver | Workers |")
    print(f"|{'---|' * 7}")
    print(before.row(f"Commit `{arguments.against}`"), now.row("Now"), sep="\n")
    print(f"\nThe driver and its relay take {now.own / before.own:.2f} of what they did.")


if __name__ == "__main__":
    main()
