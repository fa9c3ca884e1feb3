"""Tests, on a bundle's real weights, that its model ignores padding on the right."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.verifying.accuracy import output_errors
from farm.verifying.arrays import Sample, read_samples
from farm.verifying.samples import candidate_feeds
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.padding import Axes, Padding
from farm_runtime.errors import FarmError
from farm_runtime.serving.choice import why_not_here
from farm_runtime.serving.executor import Executor
from farm_runtime.serving.feeds import why_unfit
from farm_runtime.serving.groups import Feeds, Group, Schedule, run_groups
from farm_runtime.serving.resources import Resources
from workers.check.compare import TOLERANCES

_REAL_SHARES = (0.6, 1.0, 0.3)
"""Of each row of the test's batch."""
_LEAST_TOLERANCE = 1e-4


def require_ignored_padding(bundle: Path, samples: Sequence[Sample], threads: int | None = None) -> None:
    """Raises FarmError if padding, or another row, changes a result. It needs none of the bundle's targets."""
    files = BundleFiles(bundle)
    given = read_samples(files.index.variants[0].program, samples)
    # Of the variants with one graph, the longest that runs here.
    ranked = sorted(files.index.variants, key=lambda each: (not why_not_here(each), sum(each.dims.values())))
    graphs = {(repr(each.program.pins()), *(s.shard for s in each.program.steps)): each for each in ranked}
    for variant in graphs.values():
        if (padding := variant.program.padding) is None:
            continue
        # Lossy or quantised arithmetic can amplify a last bit, so either engine may show that all is well.
        for executor in _executors(Resources(files, threads, seed=0), variant):
            if not (found := _influence(executor, padding, given)):
                break
        else:
            raise FarmError(
                f'the model does not ignore what "{padding.mask}" marks as padding: in variant {variant},'
                f" {found}. Build it without padding"
            )


def zeroed(padding: Padding, results: Mapping[str, Any], feeds: Feeds) -> dict[str, Any]:
    """Another runtime's results, with zeros where a bundle has them. One of another shape is left as it is."""
    found = dict(results)
    for name, axes in padding.outputs.items():
        if axes.tokens and padding.mask in feeds and isinstance(found.get(name), np.ndarray):
            array, real = found[name], feeds[padding.mask] != 0
            sizes = [dict(enumerate(array.shape)).get(axis or 0) for axis in (axes.batch, *axes.tokens)]
            if sizes == [len(real), *[real.shape[1]] * len(axes.tokens)]:
                found[name] = np.where(_spread(real, axes, array.ndim), array, np.zeros((), array.dtype))
    return found


def _spread(real: Any, axes: Axes, rank: int) -> Any:
    """The mask, to be broadcast against a tensor with these axes."""
    grid = np.indices([len(real) if a == axes.batch else real.shape[1] for a in range(rank)], sparse=True)
    rows = 0 if axes.batch is None else grid[axes.batch]
    return np.logical_and.reduce(np.broadcast_arrays(*(real[rows, grid[axis]] for axis in axes.tokens)))


def _executors(resources: Resources, variant: Variant) -> Iterator[Executor]:
    """The compiled code, then onnxruntime on the same shards. Both take a batch as it comes."""
    files, program = resources.files, variant.program.model_copy(update={"padding": None})
    if variant.module and not why_not_here(variant):
        yield Executor(files, variant.model_copy(update={"program": program}), resources=resources)
    steps = tuple(step.model_copy(update={"piece": None}) for step in program.steps)
    program = program.model_copy(update={"steps": steps, "is_whole": False})
    yield Executor(
        files, variant.model_copy(update={"program": program, "module": None}), resources=resources
    )


def _influence(executor: Executor, padding: Padding, given: Sequence[Feeds]) -> str | None:
    """Says what changed a result, if anything did."""
    feeds, plain = _padded_call(executor, padding, given)
    names, real = list(padding.outputs), feeds[padding.mask] != 0
    turned = {
        name: np.where(_spread(real, axes, feeds[name].ndim), feeds[name], np.flip(feeds[name], axes.tokens))
        for name, axes in padding.inputs.items()
        if axes.tokens and axes.batch is not None and name != padding.mask
    }
    if change := _change(names, executor.run({**feeds, **turned}), plain):
        return f"other tokens in the padding change {change}"
    if not padding.trims:
        return None
    lengths = real.sum(axis=1).tolist()
    alone = [Group(slice(row, row + 1), length) for row, length in enumerate(lengths)]
    groups = alone if padding.splits else [Group(slice(None), max(lengths))]
    how = "taking each row alone, with no padding," if padding.splits else "cutting the padding off"
    try:
        change = _change(names, run_groups(padding, feeds, Schedule(groups), names, executor.run), plain)
    except (FarmError, ValueError) as error:
        return f"{how} fails: {error}"
    return change and f"{how} changes {change}"


def _padded_call(executor: Executor, padding: Padding, given: Sequence[Feeds]) -> tuple[Feeds, list[Any]]:
    """The first inputs that run, with the test's own mask, and their results."""
    program, refusal = executor.variant.program, "they leave no room for padding"
    fitting = (feeds for feeds in given if why_unfit(program, feeds) is None)
    for feeds in itertools.chain(fitting, candidate_feeds(program)):
        if left_out := padding.inputs.keys() - feeds.keys():
            refusal = f'they lack "{min(left_out)}"'
        elif len(mask := feeds[padding.mask]) and (mask.shape[1] > 1 or not padding.trims):
            try:
                return (padded := _padded(padding, feeds)), executor.run(padded)
            except (FarmError, IndexError) as error:
                refusal = str(error)
    raise FarmError(f"padding cannot be tested on any inputs at hand; give sample inputs: {refusal}")


def _padded(padding: Padding, feeds: Feeds) -> Feeds:
    """Real tokens stay in the padding, so a model passes only if it goes by the mask."""
    rows, length = feeds[padding.mask].shape
    if padding.splits:
        feeds = dict(Group(np.arange(len(_REAL_SHARES)) % rows, length).of(padding, feeds))
        for name, axes in padding.inputs.items() if rows == 1 else ():  # Equal rows would hide their mixing.
            if axes.batch is not None and axes.tokens:
                last = feeds[name][Group(slice(-1, None), length).within(axes)]
                last[...] = np.take(last, np.arange(length) // 2, axes.tokens[0])
    mask = feeds[padding.mask]
    shares = np.resize(_REAL_SHARES if padding.splits else [s for s in _REAL_SHARES if s < 1], len(mask))
    real = np.arange(length) < np.maximum(np.floor(shares * length), 1)[:, None]
    return {**feeds, padding.mask: real.astype(mask.dtype)}


def _change(names: Sequence[str], actual: Sequence[Any], expected: Sequence[Any]) -> str | None:
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        errors = output_errors(ours, theirs)
        if errors and errors.mismatch:
            return f'output "{name}", which then has {errors.mismatch} the padded call'
        if errors and errors.relative_error > max(TOLERANCES.get(theirs.dtype.name, 0), _LEAST_TOLERANCE):
            return f'output "{name}" by {errors.relative_error:.2%}'
    return None
