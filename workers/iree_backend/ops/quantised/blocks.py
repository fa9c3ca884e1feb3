"""Weights that are quantised in blocks, with several to a byte. They are unpacked in each call, never at load."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from passes.shapes import Expr
from passes.symbolic.expr import ONE, product
from workers.iree_backend.kernels.cpus import FLOATS, Cpu
from workers.iree_backend.kernels.families.blocked import BlockedProduct
from workers.iree_backend.kernels.families.codes import CodePacking, Codes
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.writing.terms import Term, load
from workers.iree_backend.kernels.writing.views import UnfitError, View
from workers.iree_backend.mlir.elements import FLOAT, INT32, INT64
from workers.iree_backend.mlir.loops import RankedTensor
from workers.iree_backend.ops.attention.heads import clamped, columns, width_of
from workers.iree_backend.ways.entry import Entry, give_entry
from workers.iree_backend.ways.generated import CodeSite, Loops
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

_BLOCKS = (16, 32, 64, 128, 256, 512)
_INT8_ACTIVATIONS = 4
"""The `accuracy_level` that allows them."""


def _product_kernel(site: KernelSite) -> View:
    depth, block, bits = site.attribute("K"), site.attribute("block_size"), site.attribute("bits", 4)
    if bits not in (2, 4, 8) or block not in _BLOCKS:
        raise UnfitError("its codes do not fill whole words")
    columns, blocks, planner = site.result_shape[-1], -(-depth // block), site.planner

    def table(position: int, width: int) -> Term:
        if not site.term(position).is_constant:
            raise UnfitError("only weights are packed")
        return site.term(position).reshaped((columns, Expr.of(width)))

    zero_points, kept_as = None, None
    if site.has(3) and site.term(3).dtype.is_floating_point():
        zero_points, kept_as = as_float(table(3, blocks)), FLOAT
    elif site.has(3):
        zero_points, kept_as = table(3, -(-blocks * bits // 8)), ir.DataType.FLOAT16
    tile = _tile(planner.cpu, bits, site.attribute("accuracy_level") == _INT8_ACTIVATIONS)
    codes, row_bytes = Codes(tile, bits, block, kept_as), blocks * block * bits // 8
    length = (columns + (tile.width - 1)) // tile.width * blocks * codes.length
    packing = CodePacking(
        cpu=planner.cpu,
        rows=ONE,
        columns=length,
        codes=codes,
        source=planner.in_memory(table(1, row_bytes), (columns, Expr.of(row_bytes))),
        scales=as_float(table(2, blocks)),
        zero_points=zero_points,
    )
    rows = product(site.result_shape[:-1])
    kernel = BlockedProduct(
        cpu=planner.cpu,
        rows=rows,
        columns=columns,
        source=as_float(site.term(0)).reshaped((rows, Expr.of(depth))),
        depth=depth,
        packed=planner.add(packing, Term("total", INT32), [length]),
        codes=codes,
        total=Term("total", FLOAT),
    )
    y = load(planner.add(kernel, kernel.total, site.result_shape))
    return site.computed(y + site.real(5) if site.has(5) else y)


def _tile(cpu: Cpu, bits: int, may_round: bool) -> Tile:
    """Unpacking the codes takes registers, so it has fewer rows than a plain product's."""
    dot = (cpu.nibbles if cpu.nibbles and bits <= 4 else cpu.integers) if may_round else FLOATS
    return Tile(dot, cpu.lanes, max(rows for rows, vectors in cpu.tiles if vectors == 2) // 4 * 4, 2)


def _at_run_time(site: RewriteSite, weight: ir.Value) -> ir.Value:
    """What is computed from this is computed in each call, and so is not kept from the time of loading."""
    (result,) = site.op_with_outputs(1, "Identity", weight)
    give_entry(site.made[-1], Entry(Loops(_behind_a_barrier)))
    return result


def _behind_a_barrier(site: CodeSite) -> RankedTensor:
    weight = site.tensor(0)
    return replace(weight, name=site.block.add(f"util.optimization_barrier {weight.name} : {weight.type}"))


def _field(site: RewriteSite, packed: ir.Value, bits: int, place: int) -> ir.Value:
    """One of the numbers in each byte, from the lowest, as a float."""
    if place:
        packed = site.op("BitShift", packed, bits * place, direction="RIGHT")
    return site.cast(site.op("Mod", packed, 1 << bits) if bits * (place + 1) < 8 else packed, FLOAT)


def _unpacked(site: RewriteSite, packed: ir.Value, bits: int, count: int | None = None) -> ir.Value:
    """The first `count` numbers along the last dim, as floats."""
    if bits == 8:
        return site.cast(packed, FLOAT)
    op, rank, whole = site.op, site.rank(packed), width_of(site, packed) * 8 // bits
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = op("Mod", op("BitShift", op("Unsqueeze", packed, [rank]), shifts, direction="RIGHT"), 1 << bits)
    numbers = op("Reshape", fields, [*[0] * (rank - 1), whole])
    return site.cast(columns(site, numbers, 0, count or whole), FLOAT)


def _block_zero_points(site: RewriteSite, outputs: int, blocks: int) -> ir.Value:
    bits = site.attribute("bits", 4)
    if (given := site.optional(3)) is None:
        return site.constant(1 << (bits - 1), FLOAT)
    rows = site.op("Reshape", _at_run_time(site, given), [outputs, -1])
    return (
        site.cast(rows, FLOAT)
        if site.dtype(given).is_floating_point()
        else _unpacked(site, rows, bits, blocks)
    )


def _product(site: RewriteSite) -> Replacement:
    """The numbers at one place in the bytes meet every so-manyth input, so no weight has to change its place."""
    op, bits, block = site.op, site.attribute("bits", 4), site.attribute("block_size")
    inputs, outputs, places = site.attribute("K"), site.attribute("N"), 8 // bits
    blocks, x, last = -(-inputs // block), site.widened(site[0]), site.rank(site[0]) - 1
    if padding := blocks * block - inputs:
        x = op("Pad", x, [*[0] * (2 * last + 1), padding])
    packed = op("Reshape", _at_run_time(site, site[1]), [outputs, blocks, block // places])
    scales = site.widened(op("Reshape", _at_run_time(site, site[2]), [outputs, blocks]))
    zeros = _block_zero_points(site, outputs, blocks)

    zeros, scales = (op("Unsqueeze", each, [2]) if site.rank(each) else each for each in (zeros, scales))
    total = site.widened(site[5]) if site.has(5) else None
    for place in range(places):
        steps = op("Sub", _field(site, packed, bits, place), zeros)
        weights = op("Reshape", op("Mul", steps, scales), [outputs, -1])
        met = op("Slice", x, [place], [blocks * block], [last], [places]) if places > 1 else x
        part = op("MatMul", met, op("Transpose", weights, perm=[1, 0]))
        total = part if total is None else op("Add", total, part)
    assert total is not None
    return site.cast(total, site.dtype(site[0]))


def _gather(site: RewriteSite) -> Replacement:
    """Picks first, so that only the rows that are asked for are unpacked. One that is out of range is zeros."""
    op, data, rank, bits = site.op, site[0], site.rank(site[0]), site.attribute("bits", 4)
    axis, along = site.attribute("gather_axis", 0) % rank, site.attribute("quantize_axis", 1) % rank
    block, count = site.attribute("block_size", 128), site.op("Squeeze", site.size(data, axis), [0])
    asked = site.cast(site[1], INT64)
    asked = op("Where", op("Less", asked, 0), op("Add", asked, count), asked)
    rows = clamped(site, asked, data, axis)
    steps, added = _unpacked(site, op("Gather", data, rows, axis=axis), bits), site.rank(rows) - 1

    def of_blocks(numbers: ir.Value) -> ir.Value:
        return op("Gather", numbers, op("Div", rows, block) if axis == along else rows, axis=axis)

    def spread(numbers: ir.Value) -> ir.Value:
        if axis == along:
            return numbers
        moved = along + added * (along > axis)
        return op("Gather", numbers, op("Div", site.counting(site.size(steps, moved)), block), axis=moved)

    zeros = site.constant(1 << (bits - 1), FLOAT)
    if site.has(3):
        zeros = spread(_unpacked(site, of_blocks(site[3]), bits, width_of(site, site[2])))
    real = op("Mul", op("Sub", steps, zeros), spread(site.widened(of_blocks(site[2]))))
    is_inside, later = op("Equal", rows, asked), range(added + 1, added + rank - axis)
    is_inside = op("Unsqueeze", is_inside, list(later)) if later else is_inside
    return site.cast(op("Where", is_inside, real, 0), site.dtype(site[2]))


def _product_refusal(site: Site) -> str | None:
    return first_lacking(
        site,
        {
            "blocks that are out of order": site.has(4),
            "weights whose shape is not static": site.is_dynamic(1, 2, 3, 4, 5, dims=slice(None)),
            "empty weights": 0 in site.dims_at(1),
        },
    )


def _gather_refusal(site: Site) -> str | None:
    rank, bits = len(site.dims_at(0)), site.attribute("bits", 4)
    is_along_bytes = (site.attribute("quantize_axis", 1) + 1) % max(rank, 1) == 0
    return first_lacking(
        site,
        {
            "blocks across its packed bytes": bits < 8 and not (is_along_bytes and rank > 1),
            "a table whose shape is not static": site.is_dynamic(0, 2, 3, dims=slice(None)),
        },
    )


ENTRIES = {
    "com.microsoft::GatherBlockQuantized": Entry(Rewrite(_gather), refusal=_gather_refusal),
    "com.microsoft::MatMulNBits": Entry(
        ByKernel(_product_kernel), Rewrite(_product), refusal=_product_refusal
    ),
}
