"""IREE scatters in place, and may do so into a shard's input, which the caller or a later cluster still reads."""

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site

_ALWAYS_NEW = ("ScatterElements", "ScatterND", "ConstantOfShape")


def _into_a_copy(site: Site) -> Replacement:
    """A Gather of every row makes the copy, because IREE optimises plainer ones away, and one of a lone row."""
    data, maker = site[0], site[0].producer()
    if maker is not None and maker.op_type in _ALWAYS_NEW:
        return None
    axis = next((axis for axis, size in enumerate(site.dims(data)) if size != 1), 0)
    copy = site.op("Gather", data, site.counting(site.size(data, axis)), axis=axis)
    return site.op(site.node.op_type, copy, site[1], site[2], **site.attributes())


REWRITES: dict[str, Rewrite] = dict.fromkeys(("ScatterElements", "ScatterND"), _into_a_copy)
