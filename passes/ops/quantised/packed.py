"""Ops whose weights are packed, several to a byte, with a scale for each block. Any bytes are valid."""

import math

from passes.ops.products import matrix_product
from passes.ops.record.needs import Needs, equal, fits
from passes.ops.record.op import MICROSOFT, NOT_COMPILED, Op, nothing, takes
from passes.ops.record.roles import Kind, Role
from passes.ops.record.traits import T
from passes.ops.record.view import NodeView, UndecidedError, describe
from passes.symbolic.expr import product
from passes.symbolic.info import DT, Output

_UNIFORM_SPREAD = 12**-0.5


def _product_shape(view: NodeView) -> Output:
    return Output(view.dtype(), [*view.shape(min_rank=1)[:-1], view.required("N")])


def _product_needs(view: NodeView) -> Needs:
    """Weights, scales and zero points of the sizes that it states."""
    inputs, outputs, bits = view.attribute("K"), view.attribute("N"), view.attribute("bits", 4)
    blocks = -(-inputs // (block := view.attribute("block_size")))
    yield from equal(view[0][-1], inputs)
    yield from equal(product(view[1]), outputs * blocks * block * bits // 8)
    yield from equal(product(view[2]), outputs * blocks)
    if view.has(3):
        is_packed = view.is_integer(3)
        yield from equal(product(view[3]), outputs * (-(-blocks * bits // 8) if is_packed else blocks))
    yield from fits(view[5], [outputs])


def _gather_shape(view: NodeView) -> Output:
    data = list(view.shape(min_rank=1))
    axis = view.axis(view.attribute("gather_axis"), len(data))
    if view.dtype() == DT.UINT8:  # several elements are packed in each byte
        if axis != 0:
            raise UndecidedError(f"no rule covers the packing of {describe(view.node)}")
        data[-1] *= 8 // view.attribute("bits", 4)
    return Output(view.dtype(2), [*data[:axis], *view.shape(1), *data[axis + 1 :]])


def block_scale(bits: int, terms: int) -> Role:
    """A scale has either sign, as the quantisers write it."""
    return Role(Kind.BLOCK_SCALE, typical=1 / ((1 << bits) * _UNIFORM_SPREAD * math.sqrt(terms)))


def _scale_role(view: NodeView) -> Role:
    return block_scale(view.attribute("bits", 4), view.attribute("K", 1))


def _zero_point_role(view: NodeView) -> Role:
    return Role(Kind.PACKED, typical=(1 << view.attribute("bits", 4)) / 2)


def _row_role(view: NodeView) -> Role:
    return Role(Kind.INDEX, (view[0][view.attribute("gather_axis")],))


RECORDS = (
    matrix_product(
        "MatMulNBits",
        _product_shape,
        _product_needs,
        T.QUANTISED | T.TAKES_FLOAT32,
        domain=MICROSOFT,
        attributes=takes("K", "N", "accuracy_level", "block_size", bits=[2, 4, 8], weight_prepacked=[0]),
        values={1: Kind.PACKED, 2: _scale_role, 3: _zero_point_role},
    ),
    # It needs nothing, because it gives zeros for a row that is out of range, as onnxruntime does.
    Op(
        "GatherBlockQuantized",
        _gather_shape,
        nothing,
        T.QUANTISED,
        domain=MICROSOFT,
        attributes=takes("block_size", "gather_axis", "quantize_axis", bits=[2, 4, 8]),
        values={0: Kind.PACKED, 1: _row_role, 2: _scale_role, 3: _zero_point_role},
    ),
    Op("MatMulBnb4", _product_shape, NOT_COMPILED, domain=MICROSOFT),
)
