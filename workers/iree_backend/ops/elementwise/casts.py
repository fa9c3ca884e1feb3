"""Ops that change the type of each element, or nothing at all."""

import onnx_ir as ir

from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.elements import DOUBLE, FLOAT, INT32, INT64
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways import narrow
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.formulas import Formula
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsTerm, KernelSite, of_scales
from workers.iree_backend.ways.objections import on_sizes
from workers.iree_backend.ways.site import Site


def _cast_term(site: KernelSite) -> Term:
    """To a float. Casts to integers have no one answer out of range, so they stay with the code that is swept."""
    source = site.term(0)
    if site.result_type not in (FLOAT, ir.DataType.FLOAT16) or source.dtype == ir.DataType.BFLOAT16:
        raise UnfitError("no kernel makes this cast")
    return source.cast(FLOAT).cast(site.result_type)


def _is_cheap_cast(site: KernelSite, term: Term) -> bool:
    return site.term(0).dtype.itemsize < site.result_type.itemsize or of_scales(site, term)


def cast(site: Site, x: Value) -> Value:
    """A float reaches a narrow integer through a wider one, so that -1.0 wraps as it does in onnxruntime."""
    source, target = site.dtype(site[0]), site.dtype(site.result)
    if source in narrow.NARROW:
        x = narrow.decoded(x, source)
    if target in narrow.NARROW:
        return narrow.encoded(site, x, target)
    if target.is_floating_point():
        return x.to(DOUBLE if target == DOUBLE else FLOAT)
    if x.is_float and target.is_integer() and target.bitwidth < 32:
        return x.to(INT32)
    return x.to(INT64) if x.is_float and target == ir.DataType.UINT32 else x


def _bit_cast(site: Site, x: Value) -> Value:
    target = site.dtype(site.result)
    return x.bits_as(target) if x.is_float or target.is_floating_point() else x


ENTRIES = {
    "BitCast": Entry(Formula(_bit_cast, widens=False)),  # Widening could change the bits of a NaN.
    "Cast": Entry(
        AsTerm(_cast_term, is_cheap=_is_cheap_cast, in_masks=True),
        Formula(cast, unless=on_sizes),
        Iree(),
        takes_narrow_types=True,
    ),
    "CastLike": Entry(Iree()),
    "Dropout": Entry(Iree()),
}
