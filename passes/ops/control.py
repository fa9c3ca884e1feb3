"""Branches and loops. The nodes in their bodies have records of their own."""

from passes.ops.needs import Needs, at_most, equal, single
from passes.ops.record import Op, Operands


def _loop(given: Operands) -> Needs:
    yield from single(given[0], "the count")
    yield from single(given[1], "the condition")


def _scan(given: Operands) -> Needs:
    scanned = list(given)[-given.attribute("num_scan_inputs") :]
    axes = given.attribute("scan_input_axes", [0] * len(scanned))
    lengths = [shape[axis] for shape, axis in zip(scanned, axes, strict=True)]
    for length in lengths:
        yield from equal(lengths[0], length, "the inputs that it scans must have one length")
    yield from at_most(1, lengths[0], "the inputs that it scans must have a length above 0")


STANDARD = {
    "If": Op(lambda given: single(given[0], "the condition")),
    "Loop": Op(_loop),
    "Scan": Op(_scan),
}
