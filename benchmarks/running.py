"""What `farm.load` costs: time to open and load, private memory, overhead per call, and growth over many calls.

python -m benchmarks.running build/minilm --calls 200
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farm.verifying.samples import generated_feeds
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.engines.iree_module import Context
from farm_runtime.serving.choice import by_preference, why_not_here
from farm_runtime.serving.session import Session


def mebibytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class TimedCalls:
    """Adds up the time inside the module's functions, which a bare caller of the module would spend too."""

    def __init__(self) -> None:
        self.seconds = 0.0
        call = Context.invoke

        def timed(context: Context, function: str, arguments: Any) -> Any:
            start = time.perf_counter()
            results = call(context, function, arguments)
            self.seconds += time.perf_counter() - start
            return results

        Context.invoke = timed  # type: ignore[method-assign,assignment]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure a bundle's first variant that runs here.")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--size", type=int, default=32, help="of each dynamic dim")
    arguments = parser.parse_args()

    variants = by_preference(BundleFiles(arguments.bundle).index.variants)
    variant = next(each for each in variants if not why_not_here(each))
    feeds = generated_feeds(variant.program, arguments.size)
    private, inside = mebibytes("RssAnon"), TimedCalls()
    print(f"variant          {variant}")
    print(f"open             {seconds(lambda: Session(arguments.bundle)) * 1e3:.1f} ms")
    session = Session(arguments.bundle)
    print(f"first call       {seconds(lambda: session.run(None, feeds)) * 1e3:.0f} ms")
    print(
        f"private memory   {mebibytes('RssAnon') - private:.0f} MiB; the peak of all is {mebibytes('VmHWM'):.0f} MiB"
    )

    calls, overheads, sizes = [], [], []
    for _ in range(arguments.calls):
        inside.seconds = 0.0
        calls.append(seconds(lambda: session.run(None, feeds)))
        overheads.append(calls[-1] - inside.seconds)
        sizes.append(mebibytes("RssAnon"))
    print(f"a call           {statistics.median(calls) * 1e3:.2f} ms (median)")
    print(f"  outside IREE   {statistics.median(overheads) * 1e3:.3f} ms")
    print(
        f"growth           {sizes[-1] - sizes[len(sizes) // 4]:.1f} MiB over the last three quarters of the calls"
    )


if __name__ == "__main__":
    main()
