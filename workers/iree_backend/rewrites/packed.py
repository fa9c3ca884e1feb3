"""Weights that are quantised in blocks, with several to a byte. They are unpacked in each call, never at load."""

import numpy as np
import onnx_ir as ir

from workers.iree_backend.rewrites.heads import clamped, columns, width_of
from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def field(site: Site, packed: ir.Value, bits: int, place: int) -> ir.Value:
    """One of the numbers in each byte, from the lowest, as a float."""
    if place:
        packed = site.op("BitShift", packed, bits * place, direction="RIGHT")
    return site.cast(site.op("Mod", packed, 1 << bits) if bits * (place + 1) < 8 else packed, _FLOAT)


def unpacked(site: Site, packed: ir.Value, bits: int, count: int | None = None) -> ir.Value:
    """The first `count` numbers along the last dim, as floats."""
    if bits == 8:
        return site.cast(packed, _FLOAT)
    op, rank, whole = site.op, site.rank(packed), width_of(site, packed) * 8 // bits
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = op("Mod", op("BitShift", op("Unsqueeze", packed, [rank]), shifts, direction="RIGHT"), 1 << bits)
    numbers = op("Reshape", fields, [*[0] * (rank - 1), whole])
    return site.cast(columns(site, numbers, 0, count or whole), _FLOAT)


def _block_zero_points(site: Site, outputs: int, blocks: int) -> ir.Value:
    bits = site.attribute("bits", 4)
    if (given := site.optional(3)) is None:
        return site.constant(1 << (bits - 1), _FLOAT)
    rows = site.op("Reshape", site.at_run_time(given), [outputs, -1])
    return (
        site.cast(rows, _FLOAT)
        if site.dtype(given).is_floating_point()
        else unpacked(site, rows, bits, blocks)
    )


def _product(site: Site) -> Replacement:
    """The numbers at one place in the bytes meet every so-manyth input, so no weight has to change its place."""
    op, bits, block = site.op, site.attribute("bits", 4), site.attribute("block_size")
    inputs, outputs, places = site.attribute("K"), site.attribute("N"), 8 // bits
    blocks, x, last = -(-inputs // block), site.widened(site[0]), site.rank(site[0]) - 1
    if padding := blocks * block - inputs:
        x = op("Pad", x, [*[0] * (2 * last + 1), padding])
    packed = op("Reshape", site.at_run_time(site[1]), [outputs, blocks, block // places])
    scales = site.widened(op("Reshape", site.at_run_time(site[2]), [outputs, blocks]))
    zeros = _block_zero_points(site, outputs, blocks)

    zeros, scales = (op("Unsqueeze", each, [2]) if site.rank(each) else each for each in (zeros, scales))
    total = None if site.optional(5) is None else site.widened(site[5])
    for place in range(places):
        steps = op("Sub", field(site, packed, bits, place), zeros)
        weights = op("Reshape", op("Mul", steps, scales), [outputs, -1])
        met = op("Slice", x, [place], [blocks * block], [last], [places]) if places > 1 else x
        part = op("MatMul", met, op("Transpose", weights, perm=[1, 0]))
        total = part if total is None else op("Add", total, part)
    assert total is not None
    return site.cast(total, site.dtype(site[0]))


def _gather(site: Site) -> Replacement:
    """Picks first, so that only the rows that are asked for are unpacked. One that is out of range is zeros."""
    op, data, rank, bits = site.op, site[0], site.rank(site[0]), site.attribute("bits", 4)
    axis, along = site.attribute("gather_axis", 0) % rank, site.attribute("quantize_axis", 1) % rank
    block, count = site.attribute("block_size", 128), site.op("Squeeze", site.size(data, axis), [0])
    asked = site.cast(site[1], _INT64)
    asked = op("Where", op("Less", asked, 0), op("Add", asked, count), asked)
    rows = clamped(site, asked, data, axis)
    steps, added = unpacked(site, op("Gather", data, rows, axis=axis), bits), site.rank(rows) - 1

    def of_blocks(numbers: ir.Value) -> ir.Value:
        return op("Gather", numbers, op("Div", rows, block) if axis == along else rows, axis=axis)

    def spread(numbers: ir.Value) -> ir.Value:
        if axis == along:
            return numbers
        moved = along + added * (along > axis)
        return op("Gather", numbers, op("Div", site.counting(site.size(steps, moved)), block), axis=moved)

    zeros = site.constant(1 << (bits - 1), _FLOAT)
    if site.optional(3) is not None:
        zeros = spread(unpacked(site, of_blocks(site[3]), bits, width_of(site, site[2])))
    real = op("Mul", op("Sub", steps, zeros), spread(site.widened(of_blocks(site[2]))))
    is_inside, later = op("Equal", rows, asked), range(added + 1, added + rank - axis)
    is_inside = op("Unsqueeze", is_inside, list(later)) if later else is_inside
    return site.cast(op("Where", is_inside, real, 0), site.dtype(site[2]))


REWRITES: dict[str, Rewrite] = {
    "com.microsoft::GatherBlockQuantized": _gather,
    "com.microsoft::MatMulNBits": _product,
}
