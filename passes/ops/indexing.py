"""Ops that read or write the elements that other operands pick."""

from passes.ops.needs import Needs, at_most, below, equal, fits, picks, single
from passes.ops.record import Op, Operands, alike, nothing


def _gather(given: Operands) -> Needs:
    return picks(1, given[0][given.attribute("axis")])


def _elements(given: Operands) -> Needs:
    data, indices = given[0], given[1]
    axis = given.attribute("axis") % len(data)
    for place, (dim, count) in enumerate(zip(data, indices, strict=True)):
        if place != axis:
            yield from at_most(count, dim, f"on axis {place}, the indices must not be longer than the data")
    yield from fits(given[2], indices)
    yield from picks(1, data[axis], are_written=given.has(2))


def _gather_nd(given: Operands) -> Needs:
    data, indices, batches = given[0], given[1], given.attribute("batch_dims")
    yield from fits(indices, data[:batches])
    if depth := indices[-1].constant:
        yield from picks(1, *data[batches : batches + depth])


def _scatter_nd(given: Operands) -> Needs:
    data, (*places, stated), updates = given[0], given[1], given[2]
    depth = len(data) + len(places) - len(updates)
    yield from equal(stated, depth)
    yield from fits(updates, (*places, *data[depth:]))
    if depth > 0:
        yield from picks(1, *data[:depth], are_written=True)


def _tensor_scatter(given: Operands) -> Needs:
    past, update = given[0], given[1]
    axis = given.attribute("axis", -2) % len(past)
    yield from fits(update, (*past[:axis], None, *past[axis + 1 :]))
    yield from at_most(update[axis], past[axis], "the update must not be longer than the cache")
    yield from fits(given[2], past[:1])
    if given.has(2) and given.attribute("mode", "linear") == "linear":
        yield from below(2, past[axis] - update[axis] + 1)


def _reverse_sequence(given: Operands) -> Needs:
    yield from fits(given[1], [given[0][given.attribute("batch_axis", 1)]])
    yield from below(1, given[0][given.attribute("time_axis")] + 1, "length")


def _one_hot(given: Operands) -> Needs:
    yield from single(given[1], "the depth")
    yield from fits(given[2], [2])
    if depth := given.integers(1):
        yield from at_most(1, depth[0], "the depth must be above 0")


def _suppression(given: Operands) -> Needs:
    return fits(given[0], (given[1][0], given[1][2], 4))


STANDARD = {
    **alike("Compress NonZero", Op(nothing)),
    **alike("GatherElements ScatterElements", Op(_elements)),
    "Gather": Op(_gather),
    "GatherND": Op(_gather_nd),
    "NonMaxSuppression": Op(_suppression),
    "OneHot": Op(_one_hot),
    "ReverseSequence": Op(_reverse_sequence),
    "ScatterND": Op(_scatter_nd),
    "TensorScatter": Op(_tensor_scatter),
}
