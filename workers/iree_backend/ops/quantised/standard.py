"""The standard's quantised ops. Without a kernel they are integer products and plain arithmetic.

Both keep onnxruntime's order of operations. IREE's own lowering goes through types that hold one scale, and gets
biases and scales per channel wrong.
"""

from functools import partial

import onnx_ir as ir

from workers.iree_backend.mlir.elements import FLOAT, INT32, UINT8
from workers.iree_backend.ops.products import of_matrices
from workers.iree_backend.ops.quantised.integer_kernels import (
    dequantise,
    integer_product,
    quantise,
    quantise_dynamically,
    requantised_product,
)
from workers.iree_backend.ops.windows.geometries import of_convolution
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.kernels import ByKernel
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite


def _along(site: RewriteSite, numbers: ir.Value, axis: int, rank: int) -> ir.Value:
    """Scales or zero points, shaped to broadcast: one for the tensor, or one for each place along `axis`."""
    if site.dims(numbers) == [1]:
        return site.op("Squeeze", numbers, [0])
    return site.along(numbers, axis, rank) if site.rank(numbers) == 1 else numbers


def _beside_the_input(site: RewriteSite, position: int, dtype: ir.DataType) -> ir.Value:
    x, numbers, axis = site[0], site.cast(site[position], dtype), site.attribute("axis", 1)
    if block := site.attribute("block_size"):
        return site.op("Gather", numbers, site.op("Div", site.counting(site.size(x, axis)), block), axis=axis)
    return _along(site, numbers, axis, site.rank(x))


def _saturated(site: RewriteSite, steps: ir.Value, zero: ir.Value | None, dtype: ir.DataType) -> ir.Value:
    """A NaN becomes the least value, as in onnxruntime."""
    op, whole = site.op, site.op("Round", steps)
    whole = whole if zero is None else op("Add", whole, site.cast(zero, FLOAT))
    low, high = int(dtype.min), int(dtype.max)
    return site.cast(op("Where", op("Greater", whole, low), op("Min", whole, high), low), dtype)


def _quantize(site: RewriteSite) -> Replacement:
    steps = site.op("Div", site.cast(site[0], FLOAT), _beside_the_input(site, 1, FLOAT))
    zero = _beside_the_input(site, 2, FLOAT) if site.has(2) else None
    return _saturated(site, steps, zero, site.dtype(site.result))


def _dequantize(site: RewriteSite) -> Replacement:
    steps = site.cast(site[0], INT32)
    if site.has(2):
        steps = site.op("Sub", steps, _beside_the_input(site, 2, INT32))
    real = site.op("Mul", site.cast(steps, FLOAT), _beside_the_input(site, 1, FLOAT))
    return site.cast(real, site.dtype(site.result))


def _dynamic_quantize(site: RewriteSite) -> Replacement:
    op, x, axes = site.op, site[0], range(site.rank(site[0]))
    low, high = (op(kind, site.reduce(f"Reduce{kind}", x, axes, 0), 0) for kind in ("Min", "Max"))
    scale = op("Where", op("Equal", low, high), 1, op("Div", op("Sub", high, low), 255))
    zero = _saturated(site, op("Neg", op("Div", low, scale)), None, UINT8)
    return _saturated(site, op("Div", x, scale), zero, UINT8), scale, zero


def _centred(site: RewriteSite, position: int, zero_position: int, axis: int) -> ir.Value:
    steps, zero = site.cast(site[position], INT32), site.optional(zero_position)
    if zero is None:
        return steps
    return site.op("Sub", steps, _along(site, site.cast(zero, INT32), axis, site.rank(steps)))


def _product(site: RewriteSite, left: tuple[int, int], right: tuple[int, int]) -> ir.Value:
    """Each pair has the positions of an operand and of its zero point."""
    return site.op("MatMul", _centred(site, *left, -2), _centred(site, *right, -1))


def _convolution(site: RewriteSite, image: tuple[int, int], filters: tuple[int, int]) -> ir.Value:
    """Padded first, since IREE cannot pad integers unevenly within a convolution."""
    x, weights = _centred(site, *image, 1), _centred(site, *filters, 0)
    pads = site.attribute("pads", ()) if site.attribute("auto_pad", "NOTSET") == "NOTSET" else ()
    heads, tails = (
        [site.constant([pad]) for pad in half] for half in (pads[: len(pads) // 2], pads[len(pads) // 2 :])
    )
    if site.attribute("auto_pad", "").startswith("SAME"):
        heads, tails = map(
            list, zip(*(_same_pads(site, weights, axis) for axis in range(2, site.rank(x))), strict=True)
        )
    if heads:
        x = site.op("Pad", x, site.op("Concat", [0, 0], *heads, [0, 0], *tails, axis=0))
    return site.op("Conv", x, weights, **site.attributes("auto_pad", "pads"))


def _same_pads(site: RewriteSite, weights: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
    op, ones = site.op, [1] * site.rank(weights)
    stride, step = (site.attribute(name, ones)[axis - 2] for name in ("strides", "dilations"))
    beyond_last_start = op("Mod", op("Sub", site.size(site[0], axis), 1), stride)
    total = op(
        "Max", op("Sub", op("Mul", op("Sub", site.size(weights, axis), 1), step), beyond_last_start), 0
    )
    head = op("Div", op("Add", total, int(site.attribute("auto_pad") == "SAME_LOWER")), 2)
    return head, op("Sub", total, head)


def _requantized(site: RewriteSite, sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    op, rank = site.op, site.rank(sums)
    scale, zero = (_along(site, site.cast(site[position], FLOAT), -1, rank) for position in (6, 7))
    steps = op("Mul", site.cast(sums, FLOAT), op("Div", op("Mul", left, right), scale))
    return _saturated(site, steps, zero, site.dtype(site.result))


def _qlinear_matmul(site: RewriteSite) -> Replacement:
    sums = _product(site, (0, 2), (3, 5))
    left, right = (_along(site, site.cast(site[at], FLOAT), axis, 2) for at, axis in ((1, 0), (4, 1)))
    return _requantized(site, sums, left, right)


def _qlinear_conv(site: RewriteSite) -> Replacement:
    sums, rank = _convolution(site, (0, 2), (3, 5)), site.rank(site[0])
    if site.has(8):
        sums = site.op("Add", sums, site.along(site[8], 1, rank))
    return _requantized(site, sums, _along(site, site[1], 1, rank), _along(site, site[4], 1, rank))


ENTRIES = {
    "ConvInteger": Entry(
        ByKernel(partial(integer_product, geometry=of_convolution)),
        Rewrite(lambda site: _convolution(site, (0, 2), (1, 3))),
    ),
    "DequantizeLinear": Entry(ByKernel(dequantise), Rewrite(_dequantize)),
    "DynamicQuantizeLinear": Entry(ByKernel(quantise_dynamically), Rewrite(_dynamic_quantize)),
    "MatMulInteger": Entry(
        ByKernel(partial(integer_product, geometry=of_matrices)),
        Rewrite(lambda site: _product(site, (0, 2), (1, 3))),
    ),
    "QLinearConv": Entry(
        ByKernel(partial(requantised_product, geometry=of_convolution)), Rewrite(_qlinear_conv)
    ),
    "QLinearMatMul": Entry(
        ByKernel(partial(requantised_product, geometry=of_matrices)), Rewrite(_qlinear_matmul)
    ),
    "QuantizeLinear": Entry(ByKernel(quantise), Rewrite(_quantize)),
}
