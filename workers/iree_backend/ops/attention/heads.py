"""What the attention ops share: heads, rotary positions, and picking rows of a table without leaving it."""

import math

import numpy as np
import onnx_ir as ir

from workers.iree_backend.mlir.elements import INT64
from workers.iree_backend.ways.rewrites import RewriteSite


def width_of(site: RewriteSite, value: ir.Value) -> int:
    """The last dim, which the op's refusal has required to be static."""
    width = site.dims(value)[-1]
    assert width is not None
    return width


def columns(site: RewriteSite, value: ir.Value, start: int, end: int) -> ir.Value:
    is_whole = (start, end) == (0, site.dims(value)[-1])
    return value if is_whole else site.op("Slice", value, [start], [end], [site.rank(value) - 1])


def split_heads(site: RewriteSite, value: ir.Value, heads: int) -> ir.Value:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    apart = site.op("Reshape", value, [0, 0, heads, width_of(site, value) // heads])
    return site.op("Transpose", apart, perm=[0, 2, 1, 3])


def join_heads(site: RewriteSite, value: ir.Value) -> ir.Value:
    _, heads, _, size = site.dims(value)
    assert heads is not None and size is not None
    return site.op("Reshape", site.op("Transpose", value, perm=[0, 2, 1, 3]), [0, 0, heads * size])


def score_scale(site: RewriteSite, queries: ir.Value) -> float:
    return float(site.attribute("scale") or 1 / math.sqrt(width_of(site, queries)))


def clamped(site: RewriteSite, indices: ir.Value, table: ir.Value, axis: int = 0) -> ir.Value:
    """An exported module has no guards, and no guard sees an index that takes real work to compute."""
    last = site.op("Squeeze", site.op("Sub", site.size(table, axis), 1), [0])
    return site.op("Max", site.op("Min", site.cast(indices, INT64), last), 0)


def rows_at(site: RewriteSite, table: ir.Value, indices: ir.Value) -> ir.Value:
    return site.op("Gather", table, clamped(site, indices, table))


def rotated(site: RewriteSite, x: ir.Value, cos: ir.Value, sin: ir.Value, *, interleaved: bool) -> ir.Value:
    """Turns pairs of the first elements of each head. `cos` and `sin` have one for each pair, and broadcast."""
    op, wide, pairs, size = site.op, site.widened(x), width_of(site, cos), width_of(site, x)
    cos, sin = site.widened(cos), site.widened(sin)
    turned, last = columns(site, wide, 0, 2 * pairs), site.rank(x) - 1
    if interleaved:
        places = np.arange(2 * pairs)
        cos, sin = (op("Gather", each, places // 2, axis=-1) for each in (cos, sin))
        sin = op("Mul", sin, (places % 2 * 2 - 1).astype(np.float32))
        parts = [
            op("Add", op("Mul", turned, cos), op("Mul", op("Gather", turned, places ^ 1, axis=last), sin))
        ]
    else:
        real, imaginary = columns(site, wide, 0, pairs), columns(site, wide, pairs, 2 * pairs)
        parts = [
            op("Sub", op("Mul", real, cos), op("Mul", imaginary, sin)),
            op("Add", op("Mul", imaginary, cos), op("Mul", real, sin)),
        ]
    parts += [columns(site, wide, 2 * pairs, size)] if size > 2 * pairs else []
    return site.cast(parts[0] if len(parts) == 1 else op("Concat", *parts, axis=last), site.dtype(x))
