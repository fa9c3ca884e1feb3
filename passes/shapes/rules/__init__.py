"""The table of shape rules, by domain and op. An op that is not here is left to ONNX's own inference."""

from typing import NamedTuple

from passes.graph.ops import BROADCASTING
from passes.shapes.call import Rule
from passes.shapes.rules import backend, contrib, creation, elementwise, indexing, layout, linear, spatial


class Entry(NamedTuple):
    apply: Rule
    since: int  # the first opset that the rule understands


# Before these opsets, the ops took other operands or broadcast in another way.
_SINCE = {"Reshape": 5, "Tile": 6, "Cast": 6, "Pad": 2, "Split": 2, "Upsample": 7, "Concat": 4}
_SINCE |= dict.fromkeys(BROADCASTING, 7)

RULES: dict[tuple[str, str], Entry] = {
    ("", op): Entry(rule, _SINCE.get(op, 1))
    for family in (creation, elementwise, indexing, layout, linear, spatial)
    for op, rule in family.RULES.items()
} | {key: Entry(rule, 1) for key, rule in (contrib.RULES | backend.RULES).items()}
