"""Ops that only rearrange elements."""

import numpy as np
import onnx_ir as ir

from workers.iree_backend.rewrites.site import Operand, Replacement, Rewrite, Site


def _reshape(site: Site) -> Replacement:
    """Where dynamic dims merge and static ones change too, IREE takes all but one of the former for 1."""
    before, after = site.dims(site[0]), site.dims(site.node.outputs[0])
    if before.count(None) < 2 or after.count(None) != 1 or 0 in after:
        return None
    flat = site.op("Flatten", site[0], axis=len(before) - before[::-1].index(None))
    return flat if site.dims(flat) == after else site.op("Reshape", flat, [size or -1 for size in after])


def _slice(site: Site) -> Replacement:
    """IREE misjudges a backward slice that starts past the end, so those gather."""
    op, x, steps = site.op, site[0], None if site.optional(4) is None else site.known(site[4])
    if steps is None or (steps > 0).all():
        return None
    axes = np.arange(len(steps)) if site.optional(3) is None else site.known(site[3])
    if axes is None:
        return None
    for place, (axis, step) in enumerate(zip(axes.tolist(), steps.tolist(), strict=True)):
        start, end = (op("Gather", site.cast(site[at], ir.DataType.INT64), [place]) for at in (1, 2))
        if step > 0:
            x = op("Slice", x, start, end, [axis], [step])
            continue
        size = site.size(x, axis)
        # onnxruntime reads the largest integer as "to the end" in this direction too.
        is_open = op("Or", op("Equal", end, 2**31 - 1), op("Equal", end, 2**63 - 1))
        start, end = _clamped(site, start, size, 0), op("Where", is_open, -1, _clamped(site, end, size, -1))
        count = op("Div", op("Add", op("Max", op("Sub", start, end), 0), -step - 1), -step)
        x = op("Gather", x, op("Add", op("Mul", site.counting(count), step), start), axis=axis)
    return x


def _clamped(site: Site, place: ir.Value, size: ir.Value, least: int) -> ir.Value:
    op = site.op
    counted = op("Add", place, op("Where", op("Less", place, 0), size, 0))
    return op("Min", op("Max", counted, least), op("Sub", size, 1))


def _regrouped(site: Site) -> Replacement:
    """IREE moves blocks between depth and space only if the dims are static."""
    op, x, block = site.op, site[0], site.attribute("blocksize")
    if site.static(x) is not None:
        return None
    n, c, h, w = (site.size(x, axis) for axis in range(4))
    split: tuple[Operand, ...]
    side, channels_first = [block], site.attribute("mode", "DCR") == "CRD"
    if site.node.op_type == "DepthToSpace":
        c = op("Div", c, block * block)
        split = (n, c, side, side, h, w) if channels_first else (n, side, side, c, h, w)
        order = [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2]
        joined = (n, c, op("Mul", h, block), op("Mul", w, block))
    else:
        h, w = op("Div", h, block), op("Div", w, block)
        split, order = (n, c, h, side, w, side), [0, 1, 3, 5, 2, 4] if channels_first else [0, 3, 5, 1, 2, 4]
        joined = (n, op("Mul", c, block * block), h, w)
    blocks = op("Transpose", op("Reshape", x, op("Concat", *split, axis=0)), perm=order)
    return op("Reshape", blocks, op("Concat", *joined, axis=0))


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _regrouped),
    "Reshape": _reshape,
    "Slice": _slice,
}
