"""onnxruntime's rotary positions, of which a token has one, or three in a model that can also see images."""

import numpy as np
from numpy.typing import NDArray

from passes.ops.attention.scoring import in_heads
from passes.shapes import Expr
from passes.symbolic.expr import product
from workers.iree_backend.kernels.families.rotary import Rotary, Turning
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View, static
from workers.iree_backend.ops.attention.heads import clamped, rotated, width_of
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

_MOST_PAIRS = 512


def _streams(site: Site) -> NDArray[np.int64]:
    """Which of a token's positions each pair turns by. Their sections lie one after another, or take turns."""
    pairs = np.arange(site.dims(site[2])[1] or 0)
    sections = np.array(site.attribute("mrope_section", (len(pairs), 0, 0)))
    if site.attribute("mrope_layout"):
        return np.where(pairs < 3 * sections[pairs % 3], pairs % 3, 0)
    return np.repeat(np.arange(3), sections)


def _heads(site: Site) -> int:
    """Of an operand that has them all in one dim."""
    return int(site.attribute("num_heads") or (site.dims(site[0])[-1] or 0) // (2 * len(_streams(site))))


def _kernel(site: KernelSite) -> View:
    (batch, heads, length, size), streams = in_heads(site.result_shape, _heads(site)), _streams(site)
    if site.rank(site[1]) < 2 or len(streams) > _MOST_PAIRS:
        raise UnfitError("it has only the first position, or very wide heads")
    tokens, scale, is_flat = batch * length, site.attribute("scale", 1.0), site.rank(site[0]) == 3
    source = as_float(site.term(0)) if is_flat else as_float(site.term(0)).transposed((0, 2, 1, 3))
    positions = site.term(1).reshaped((product(site.shape_of(1)[:-2]), tokens))
    cos, sin = (as_float(site.term(table)) * scale for table in (2, 3))
    kernel = Turning(
        cpu=site.planner.cpu,
        rows=tokens,
        columns=Expr.of(static(heads * size)[0]),
        source=source.reshaped((tokens, heads, size)),
        heads=static(heads)[0],
        rotary=Rotary(
            cos, sin, (site.shape_of(2)[0], len(streams)), bool(site.attribute("interleaved")), positions
        ),
        streams=tuple(streams.tolist()),
    )
    y = site.planner.add(kernel, Term("total", site.result_type), (batch, length, heads, size))
    return y.reshaped(site.result_shape) if is_flat else y.transposed((0, 2, 1, 3))


def _as_plain_ops(site: RewriteSite) -> Replacement:
    op, x, positions, streams = site.op, site[0], site[1], _streams(site)
    if is_flat := site.rank(x) == 3:
        x = op("Reshape", x, [0, 0, _heads(site), width_of(site, x) // _heads(site)])
    if site.rank(positions) < 2:
        positions = op("Unsqueeze", op("Add", site.counting(site.size(site[0], -2)), positions), [0])
    positions = clamped(site, positions, site[2])
    if site.rank(positions) == 2:
        rows = op("Unsqueeze", positions, [2])
    else:
        rows = op("Transpose", op("Gather", positions, streams, axis=0), perm=[1, 2, 0])
    places = op("Unsqueeze", op("Add", op("Mul", rows, len(streams)), np.arange(len(streams))), [1 + is_flat])
    cos, sin = (site.widened(op("Gather", op("Reshape", site[table], [-1]), places)) for table in (2, 3))
    cos, sin = (op("Mul", each, site.attribute("scale", 1.0)) for each in (cos, sin))
    y = rotated(site, x, cos, sin, interleaved=bool(site.attribute("interleaved")))
    return op("Reshape", y, [0, 0, width_of(site, site[0])]) if is_flat else y


def _refusal(site: Site) -> str | None:
    return first_lacking(site, {"a head size that is not static": site.is_dynamic(0, 2, 3)})


_ENTRY = Entry(ByKernel(_kernel), Rewrite(_as_plain_ops), refusal=_refusal)
ENTRIES = {"com.microsoft::MRotaryEmbedding": _ENTRY, "com.microsoft::RotaryEmbedding": _ENTRY}
