"""onnxruntime's `MatMulNBits`."""

from passes.shapes import Expr
from passes.symbolic.expr import ONE, product
from workers.iree_backend.kernels.cpus import FLOATS, Cpu
from workers.iree_backend.kernels.families.blocked import BlockedProduct
from workers.iree_backend.kernels.families.codes import CodePacking, Codes
from workers.iree_backend.kernels.families.tile import Tile
from workers.iree_backend.kernels.selection.reading import Reading, Rule, as_float
from workers.iree_backend.kernels.writing.terms import FLOAT, INT32, Term, load
from workers.iree_backend.kernels.writing.views import UnfitError, View

_BLOCKS = (16, 32, 64, 128, 256, 512)
_INT8_ACTIVATIONS = 4
"""The `accuracy_level` that allows them."""


def _matmul_of_codes(node: Reading) -> View:
    depth, block, bits = node.attribute("K"), node.attribute("block_size"), node.attribute("bits", 4)
    if bits not in (2, 4, 8) or block not in _BLOCKS:
        raise UnfitError("its codes do not fill whole words")
    columns, blocks, planner = node.shape[-1], -(-depth // block), node.planner

    def table(position: int, width: int) -> Term:
        if not node.term(position).is_constant:
            raise UnfitError("only weights are packed")
        return node.term(position).reshaped((columns, Expr.of(width)))

    zero_points, kept_as = None, ""
    if node.has(3) and node.term(3).dtype.is_floating_point():
        zero_points, kept_as = as_float(table(3, blocks)), "f32"
    elif node.has(3):
        zero_points, kept_as = table(3, -(-blocks * bits // 8)), "f16"
    tile = _tile(planner.cpu, bits, node.attribute("accuracy_level") == _INT8_ACTIVATIONS)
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
    rows = product(node.shape[:-1])
    kernel = BlockedProduct(
        cpu=planner.cpu,
        rows=rows,
        columns=columns,
        source=as_float(node.term(0)).reshaped((rows, Expr.of(depth))),
        depth=depth,
        packed=planner.add(packing, Term("total", INT32), [length]),
        codes=codes,
        total=Term("total", FLOAT),
    )
    y = load(planner.add(kernel, kernel.total, node.shape))
    return node.computed(y + node[5] if node.has(5) else y)


def _tile(cpu: Cpu, bits: int, may_round: bool) -> Tile:
    """Unpacking the codes takes registers, so it has fewer rows than a plain product's."""
    dot = (cpu.nibbles if cpu.nibbles and bits <= 4 else cpu.integers) if may_round else FLOATS
    return Tile(dot, cpu.lanes, max(rows for rows, vectors in cpu.tiles if vectors == 2) // 4 * 4, 2)


RULES: dict[str, Rule] = {"com.microsoft::MatMulNBits": _matmul_of_codes}
