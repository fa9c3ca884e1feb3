"""What each further job costs the driver and its relay.

    python -m benchmarks.driver_cost

The jobs are 30-layer decoders that share nothing: each has a file, a vocabulary and a length of its own. A small and a
large batch are built cold, and the difference in CPU time is divided by the difference in jobs.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import yaml

from benchmarks.decoder import write_decoder

_LAYERS = 30
_FEW = 6

_MEASURED_BUILD = """
import json, resource, sys, time
import psutil
import farm
from farm.dispatch.dispatcher import Dispatcher
from farm.output.weights import WeightArchive

spent = {"copying": 0.0}
copy, close = WeightArchive.copy_weights, Dispatcher.close

def timed_copy(*arguments):
    start = time.thread_time()
    copy(*arguments)
    spent["copying"] += time.thread_time() - start

async def measured_close(self):
    spent["relay"] = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    spent["linker"] = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    await close(self)

WeightArchive.copy_weights, Dispatcher.close = timed_copy, measured_close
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

    def row(self) -> str:
        parts = (self.driver, self.relay, self.own, self.copying, self.linker, self.workers)
        return f"| {' | '.join(f'{1000 * seconds:,.0f} ms' for seconds in parts)} |"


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


def further_job(jobs: list[dict[str, object]], report: Path) -> Cost:
    """Leaves the large batch's report at `report`."""
    few, many = (astuple(_batch(batch, report)) for batch in (jobs[:_FEW], jobs))
    return Cost(*((more - less) / (len(jobs) - _FEW) for less, more in zip(few, many, strict=True)))


def _batch(jobs: list[dict[str, object]], report: Path) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs.yaml").write_text(yaml.safe_dump({"jobs": jobs}))
        done = subprocess.run(
            [sys.executable, "-c", _MEASURED_BUILD, "jobs.yaml"],
            cwd=folder,
            stdout=subprocess.PIPE,
            check=True,
        )
        shutil.copy(Path(folder, "out/report.json"), report)
    return Cost(**json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=30, help=f"in the large batch; the small one has {_FEW}")
    parser.add_argument(
        "--keep", type=Path, help="a folder to write report.json and job-ms in, for benchmarks.scheduling"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as scratch:
        jobs = write_jobs(Path(scratch), arguments.jobs)
        keep = arguments.keep or Path(scratch)
        keep.mkdir(parents=True, exist_ok=True)
        cost = further_job(jobs, keep / "report.json")
        (keep / "job-ms").write_text(f"{1000 * (cost.own + cost.copying):.0f}")
    print("| Driver | Relay | Both | Copying weights | Linker on the driver | Workers |")
    print(f"|{'---|' * 6}", cost.row(), sep="\n")


if __name__ == "__main__":
    main()
