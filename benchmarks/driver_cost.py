"""What each further job costs the driver and its relay.

    python -m benchmarks.driver_cost [--private]

The jobs are 30-layer decoders that share nothing: each has a file, a vocabulary and a length of its own. A small and a
large batch are built cold, and the difference in CPU time is divided by the difference in jobs.
Without --private, the jobs have `share_weights`.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks.decoder import write_decoder
from benchmarks.standing_ray import standing_ray

_LAYERS = 30
_FEW = 6

_MEASURED_BUILD = """
import json, resource, sys, time
import psutil
import farm, farm.building.driver, farm.building.away.escort, farm.building.plans.planning
from farm.dispatch.dispatcher import Dispatcher

# The time of the imports drifts by more than twenty jobs cost.
spent, close, start = {}, Dispatcher.close, time.process_time()

async def measured_close(self):
    spent["relay"] = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    spent["driver"] = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    await close(self)

Dispatcher.close = measured_close
report = farm.build("jobs.yaml", output="out", **json.loads(sys.argv[1]))
assert report.ok and all(job.variants[0].fallback_nodes == 0 for job in report.jobs)
spent["driver"] += time.process_time() - start
print(json.dumps({**spent, "workers": report.core_usage.cpu_seconds}))
"""


@dataclass(frozen=True)
class Cost:
    """In seconds of CPU time."""

    driver: float
    """With its threads, and the linker where it runs one."""
    relay: float
    workers: float

    @property
    def own(self) -> float:
        return self.driver + self.relay

    def table(self) -> str:
        cells = (f"{1000 * seconds:,.0f} ms" for seconds in (self.driver, self.relay, self.own, self.workers))
        return f"| Driver | Relay | Both | Workers |\n|---|---|---|---|\n| {' | '.join(cells)} |"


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


def further_job(manifest: dict[str, Any], folder: Path, **keywords: str) -> Cost:
    """`keywords` are for `farm.build`. The large batch's manifest and output are left in `folder`/many."""
    jobs = manifest["jobs"]
    few = astuple(_batch(manifest | {"jobs": jobs[:_FEW]}, folder / "few", keywords))
    many = astuple(_batch(manifest, folder / "many", keywords))
    return Cost(*((more - less) / (len(jobs) - _FEW) for less, more in zip(few, many, strict=True)))


def _batch(manifest: dict[str, Any], folder: Path, keywords: dict[str, str]) -> Cost:
    folder.mkdir()
    (folder / "jobs.yaml").write_text(yaml.safe_dump(manifest))
    command = [sys.executable, "-c", _MEASURED_BUILD, json.dumps(keywords)]
    return Cost(**json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=30, help=f"in the large batch; the small one has {_FEW}")
    parser.add_argument(
        "--keep", type=Path, help="a folder to write report.json and job-ms in, for benchmarks.scheduling"
    )
    parser.add_argument("--private", action="store_true", help="keep the weights on the driver")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="farm-bench-") as name:
        scratch, options = Path(name), {"share_weights": not arguments.private}
        manifest = {"jobs": write_jobs(scratch, arguments.jobs), "options": options}
        # On a Ray of its own, the driver would give whole jobs to workers even without the option.
        with standing_ray() if arguments.private else contextlib.nullcontext("local") as address:
            cost = further_job(manifest, scratch, cache="cache", address=address)
        if json.loads((report := scratch / "many/out/report.json").read_text())["cache_hits"]:
            raise SystemExit("the jobs shared work")
        if keep := arguments.keep:
            keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(report, keep)
            (keep / "job-ms").write_text(f"{1000 * cost.own:.0f}")
    print(cost.table())


if __name__ == "__main__":
    main()
