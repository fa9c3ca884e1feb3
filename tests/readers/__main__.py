"""Fuzzes the readers of models, manifests, `bundle.json` and cache entries.

Every input must give a result or a clear error, within a cap on time and memory, and without using the network.
Input N of a seed is always the same, so `--first N --inputs 1` repeats a failure.
"""

import argparse
import contextlib
import itertools
import logging
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil

from farm_runtime.errors import FarmError
from tests.readers.bundles import Bundles
from tests.readers.entries import Entries
from tests.readers.manifests import Manifests
from tests.readers.models import Models

READERS = {"model": Models, "manifest": Manifests, "bundle": Bundles, "entry": Entries}
MOST_CPU_SECONDS = 5
MOST_BYTES = 1 << 30


class Breach(BaseException):
    """No reader's `except Exception` can hide it."""


def out_of_time(*_):
    raise Breach(f"more than {MOST_CPU_SECONDS} s of CPU")


def forbid_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise Breach(f"it used the network: {event}")


@contextlib.contextmanager
def memory_capped():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MOST_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def outcome_of(reader, content):
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        return "read" if reader.read(content) else "refused"
    except FarmError as error:
        cause = error
        while cause := cause.__cause__ or cause.__context__:
            if isinstance(cause, MemoryError):
                raise cause from None
        assert str(error).strip(), "an error with no message"
        return "refused"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def fuzz(name, reader, flags):
    """Returns how many inputs failed. Each place that fails is shown once."""
    outcomes, shown, longest, end = Counter(), set(), 0, time.monotonic() + flags.seconds
    for content in reader.sound_inputs():
        assert reader.read(content), f"a sound {name} was refused"
    began = time.process_time()
    with memory_capped():
        for number in itertools.islice(itertools.count(flags.first), flags.inputs):
            if time.monotonic() > end:
                break
            content, start = reader.mutant(random.Random(f"{flags.seed} {number}")), time.process_time()
            try:
                outcomes[outcome_of(reader, content)] += 1
            except (Exception, Breach) as error:
                outcomes["failed"] += 1
                place = (type(error), *traceback.extract_tb(error.__traceback__)[-1][:2])
                if place not in shown:
                    shown.add(place)
                    trace = "".join(traceback.format_exception(error, limit=-flags.frames, chain=False))
                    print(
                        f"{name} --seed {flags.seed} --first {number} --inputs 1\n{trace[-6000:]}", flush=True
                    )
            longest = max(longest, time.process_time() - start)
    counts = ", ".join(f"{outcomes[each]:,} {each}" for each in ("read", "refused", "failed"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    spent = f"{time.process_time() - began:.0f} s of CPU, the slowest {longest:.2f} s"
    print(f"{name}: {outcomes.total():,} inputs: {counts}; {spent}; process peak {peak} MiB")
    return outcomes["failed"]


def main():
    parser = argparse.ArgumentParser("python -m tests.readers", description=__doc__)
    parser.add_argument("readers", nargs="+", choices=READERS)
    parser.add_argument("--seconds", type=float, default=600, help="for each reader")
    parser.add_argument("--inputs", type=int, help="the most for each reader")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--frames", type=int, default=6, help="of each traceback")
    flags = parser.parse_args()
    logging.disable()
    signal.signal(signal.SIGPROF, out_of_time)
    sys.addaudithook(forbid_network)
    failed = 0
    for name in flags.readers:
        with tempfile.TemporaryDirectory() as folder:
            failed += fuzz(name, READERS[name](Path(folder)), flags)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
