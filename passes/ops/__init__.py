"""One record for each op, with all that the passes and the check know of it. `record/op.py` says what that is.

The records stand in families, each beside its rules. An op with no record falls back, and ONNX infers its shapes.
"""

from collections.abc import Iterator
from functools import cache

import onnx
import onnx_ir as ir

from passes.ops import (
    attention,
    control,
    elementwise,
    experts,
    indexing,
    layout,
    opaque,
    products,
    quantised,
    randomness,
    recurrent,
    reductions,
    structured,
    windows,
)
from passes.ops.record.needs import Divisor, Indices, Need, SizeAgreement
from passes.ops.record.op import Op
from passes.ops.record.signatures import Signature
from passes.ops.record.traits import Trait
from passes.ops.record.view import NodeView

__all__ = [
    "FAMILIES",
    "RECORDS",
    "Divisor",
    "Indices",
    "Need",
    "NodeView",
    "Op",
    "SizeAgreement",
    "Trait",
    "op_name",
    "ops_with",
    "record_named",
    "record_of",
    "signature_of",
]

FAMILIES = (
    *(elementwise, reductions, indexing, layout, products, windows, attention, quantised, recurrent, control),
    *(experts, randomness, structured, opaque),
)


def _named_records() -> Iterator[tuple[str, Op]]:
    for family in FAMILIES:
        for record in family.RECORDS:
            for name in record.names.split():
                yield f"{record.domain}::{name}" if record.domain else name, record


RECORDS = dict(_named_records())
"""By `op_name`."""
_UNKNOWN = Op("")


def op_name(node: ir.Node | onnx.NodeProto) -> str:
    """`Add` for a standard op, `com.microsoft::Attention` for any other."""
    domain = node.domain
    return f"{domain}::{node.op_type}" if domain and domain != "ai.onnx" else node.op_type


def record_named(op: str) -> Op:
    """An op with no record gets one that knows nothing, and is not compiled."""
    return RECORDS.get(op, _UNKNOWN)


def record_of(node: ir.Node | onnx.NodeProto) -> Op:
    return RECORDS.get(op_name(node), _UNKNOWN)


@cache
def ops_with(traits: Trait) -> frozenset[str]:
    """The names of those that have any of these traits."""
    return frozenset(op for op, record in RECORDS.items() if record.has(traits))


def signature_of(node: ir.Node | onnx.NodeProto) -> Signature:
    """Empty for an op that is not quantised."""
    return record_of(node).signature.for_count(len(node.inputs if isinstance(node, ir.Node) else node.input))
