"""Col2Im, which adds overlapping blocks into an image. It is what torch's `Fold` exports as."""

from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, widened
from workers.iree_backend.ways.site import Site


def _col2im(w: NodeWriter) -> Array:
    """Each pixel collects from the blocks that cover it, so no two threads write one place."""
    x, image, site = w[0], w.integers(1), w.site
    block, rank = w.integers(2), len(image)
    strides, dilations = (site.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads, taps = site.attribute("pads") or [0] * 2 * rank, w.product(block)
    places = [
        (image[at] + pads[at] + pads[rank + at] - (block[at] - 1) * dilations[at] - 1) / strides[at] + 1
        for at in range(rank)
    ]

    def pixel(item: Value, channel: Value, *point: Value) -> Value:
        total = w.variable(widened(w.block.constant(0, x.dtype)))
        with w.loop(taps) as tap:
            is_covered, column = tap >= 0, []
            for at, offset in enumerate(w.unravelled(tap, block)):
                start = point[at] + pads[at] - offset * dilations[at]
                column.append(start / strides[at])
                is_covered &= (start >= 0) & (start % strides[at]).equals(0) & (column[at] < places[at])
            with w.when(is_covered):
                total.add(widened(x[item, channel * taps + tap, w.flat(column, places)]))
        return total.get()

    return w.filled(w.result([x.shape[0], x.shape[1] / taps, *image]), pixel, cost=taps)


def _refusal(site: Site) -> str | None:
    """Without these sizes the record has no needs, and so no guard keeps the reads inside the columns."""
    block = site.known(site[2])
    lacking = {
        "an image whose size the data give": site.comes_from_data(1),
        "a block that is empty, or not constant": block is None or block.size == 0 or block.min() < 1,
    }
    return first_lacking(site, lacking)


ENTRIES = {"Col2Im": Entry(Procedure(_col2im), refusal=_refusal)}
