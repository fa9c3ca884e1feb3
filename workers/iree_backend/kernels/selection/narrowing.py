"""The product of floats and a matrix of weights, in integers: `precision=int8`."""

from dataclasses import replace

from onnx_ir import DataType

from farm_runtime.bundle.narrowing import STEPS, NarrowMatrix
from passes.shapes import Expr
from passes.symbolic.expr import ONE
from workers.iree_backend.kernels.families.rotation import Rotation, zero_point_of
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.multiplying import Factors, multiplied
from workers.iree_backend.kernels.selection.planner import KernelPlanner, NarrowedProduct
from workers.iree_backend.kernels.writing.terms import Term, apply, load
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.elements import FLOAT, INT32

_DEPTHS = range(16, (1 << 24) // STEPS)
"""A shorter row gains nothing, and a longer one's sum could overflow."""
_LEAST_COLUMNS = 8
"""Rounding a row costs as much as multiplying it by fewer."""


def narrowed_product(planner: KernelPlanner, shape: Geometry, x: Term, weights: Term) -> Term | None:
    """None unless the weights are a parameter's own, or some of its columns: the bundle must be able to narrow it."""
    stored = weights.operands[0] if weights.op == "cast" else weights
    is_worthwhile = shape.depth in _DEPTHS and shape.columns >= _LEAST_COLUMNS
    if not (
        planner.precision == "int8" and planner.node in planner.projecting and is_worthwhile and stored.view
    ):
        return None
    if stored.dtype not in (FLOAT, DataType.FLOAT16) or not (place := _place_in_matrix(stored.view, shape)):
        return None
    (matrix, first_column), dot, (rows, columns) = place, planner.cpu.integers, shape.result_shape
    given, depth, words = stored.view.buffer, Expr.of(shape.depth), Expr.of(matrix.length // 4)
    codes = replace(given, dtype=DataType.INT8, length=Expr.of(matrix.length))
    floats = View.whole(replace(given, dtype=FLOAT, length=words), [words])

    def for_each_row(start: int, count: Expr) -> View:
        """A copy, so that nothing holds on to the parameter once the module is loaded."""
        own = load(floats.sliced(0, Expr.of(start), count))
        return planner.in_memory(own, [count], own=True).broadcast((rows, count))

    def rotation() -> tuple[View, ...]:
        """Products of one input share it, so the bundle gives their weights the same factors."""
        source = x * load(for_each_row(matrix.factors_at, depth))
        kernel = Rotation(cpu=planner.cpu, rows=rows, columns=depth, source=source)
        integers = planner.add(kernel, Term("total", dot.activations), shape.source_shape)
        return integers, planner.further(Term("total", FLOAT), (rows, ONE))

    integers, row_scales = planner.once("rotation", x, shape.source_shape, rotation)
    column_scales = for_each_row(matrix.scales_at + first_column, columns)
    narrow, excess = load(replace(stored.view, buffer=codes)), None
    if zero := zero_point_of(dot.activations):
        # What the zero point adds to each column. A float holds it exactly, and a sum that wraps around comes back.
        added = (apply("sum", narrow.cast(FLOAT)) * zero).cast(INT32)
        excess = planner.compute(added, (ONE, depth, columns), [1], collapses=True).reshaped([columns])
    total = multiplied(planner, shape, Factors(dot, load(integers), narrow.cast(dot.weights)))
    total = total - load(shape.result(excess.broadcast((rows, columns)))) if excess else total
    planner.narrowed.append(
        NarrowedProduct(planner.node, integers.buffer, shape.depth, given, codes, matrix.axis)
    )
    scales = load(shape.result(row_scales.broadcast((rows, columns)))) * load(shape.result(column_scales))
    return total.cast(FLOAT) * scales


def _place_in_matrix(view: View, shape: Geometry) -> tuple[NarrowMatrix, int] | None:
    """The parameter, and the first of its columns that the view has."""
    source, offset = view.buffer.source, view.offset.constant
    if source is None or not source.is_graph_input() or source.shape is None or offset is None:
        return None
    dims = list(source.shape.numpy())[-2:]
    if len(dims) < 2 or Expr.of(dims[0] * dims[1]) != view.buffer.length:
        return None
    strides, pitch = (view.stride(1), view.stride(2)), Expr.of(dims[1])
    if strides == (pitch, ONE) and shape.depth == dims[0]:
        return NarrowMatrix(dims, -2), offset
    if strides == (ONE, pitch) and shape.depth == dims[1] and offset % dims[1] == 0:
        return NarrowMatrix(dims, -1), offset // dims[1]
    return None
