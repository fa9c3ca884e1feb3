"""Operands that set a shape, a pad, a step or an axis.

Some of their values are special, such as -1 for a size, and many are invalid. Where the data supply one, IREE
assumes the plain case and trusts it. So such a node is left to a procedure, and is not rewritten.
"""

from passes.shards.positions import op_name
from workers.iree_backend.rewrites.site import Site

DECIDING: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "CumSum": (1,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (2,),
    "Reshape": (1,),
    "Slice": (3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "Unsqueeze": (1,),
}


def is_decided_by_data(site: Site) -> bool:
    return any(map(site.comes_from_data, DECIDING.get(op_name(site.node), ())))
