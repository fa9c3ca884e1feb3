"""Ops that only rearrange elements."""

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site


def _reshape(site: Site) -> Replacement:
    """Where dynamic dims merge and static ones change too, IREE takes all but one of the former for 1."""
    before, after = site.dims(site[0]), site.dims(site.node.outputs[0])
    if before.count(None) < 2 or after.count(None) != 1 or 0 in after:
        return None
    flat = site.op("Flatten", site[0], axis=len(before) - before[::-1].index(None))
    return flat if site.dims(flat) == after else site.op("Reshape", flat, [size or -1 for size in after])


REWRITES: dict[str, Rewrite] = {"Reshape": _reshape}
