"""Searches for those of a job's variants that this machine can run and that some sample fits."""

import tempfile
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from farm.manifest import Job
from farm.mixing.choices import Choices
from farm.mixing.trials import Entrant, TrialFiles, Trials
from farm.model.source import Source
from farm.reporting.report import MixSearch
from farm.verifying.arrays import read_samples
from farm.verifying.measure import right_results
from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.precision import Precision
from farm_runtime.engines.cores import default_threads
from farm_runtime.serving.choice import why_not_here
from farm_runtime.serving.feeds import why_unfit

_MOST_AT_ONCE = 16
"""Each run has its own activations."""


def search_variants(
    job: Job,
    model: Source,
    candidates: Mapping[int, tuple[Choices, Mapping[Precision, Variant]]],
    write: Callable[[Path], None],
) -> dict[int, MixSearch]:
    """By the variants' places. `model` gives the right results, and `write` a bundle of the `candidates`."""
    program = next(iter(candidates.values()))[1]["exact"].program
    given = read_samples(program, job.inputs)
    found: dict[int, MixSearch] = {}
    alike: dict[Hashable, dict[int, Entrant]] = {}
    for number, (choices, variants) in candidates.items():
        fitting = [n for n, feeds in enumerate(given) if not why_unfit(variants["exact"].program, feeds)]
        if not choices.blocks:
            found[number] = MixSearch(skipped="none of its blocks has code in another precision")
        elif not fitting:
            found[number] = MixSearch(skipped="none of the job's inputs fits it")
        elif obstacle := why_not_here(variants["exact"]):
            found[number] = MixSearch(skipped=f"it could not be run: {obstacle}", is_final=False)
        else:
            alike.setdefault(choices.likeness, {})[number] = Entrant(choices, variants, fitting)
    if not alike:
        return found

    wanted = sorted({n for group in alike.values() for each in group.values() for n in each.samples})
    answers = right_results(model, program, [given[n] for n in wanted], is_source=not job.expect.reference)
    cases = {n: (given[n], results) for n, results in zip(wanted, answers, strict=True)}
    # An open bundle needs no folder, so the weights go with this process, however that ends.
    with tempfile.TemporaryDirectory(prefix="farm-") as folder:
        write(Path(folder))
        files = TrialFiles(Path(folder))
    pool = ThreadPoolExecutor(min(default_threads(), _MOST_AT_ONCE))
    try:
        for group in alike.values():
            found |= dict.fromkeys(
                group, Trials(files, list(group.values()), cases, job.expect, pool).search()
            )
    finally:
        pool.shutdown(cancel_futures=True)
    return found
