"""The reasons that many ops share: against one way, as its `unless`, or against a node, as a `refusal`."""

from collections.abc import Mapping

from passes.ops import op_name
from passes.opsets.upgrade import OLDEST_OPSET
from workers.iree_backend.ways.entry import Objection
from workers.iree_backend.ways.site import Site


def by_data(*positions: int) -> Objection:
    """`positions` are of the operands that set a shape, a pad, a step or an axis.

    Some of their values are special, such as -1 for a size, and many are invalid. Where the data supply one, IREE
    assumes the plain case and trusts it, and so do rewrites. Only a procedure tests it.
    """
    return lambda site: "the data decide its form" if any(map(site.comes_from_data, positions)) else None


def on_sizes(site: Site) -> str | None:
    values = [value for value in (*site.node.inputs, *site.node.outputs) if value is not None]
    are_sizes = all(site.shapes.info(value).integers() is not None for value in values)
    return "IREE works out arithmetic on sizes on the host, and shapes depend on that" if are_sizes else None


def in_old_opset(site: Site) -> str | None:
    if site.opset >= OLDEST_OPSET:
        return None
    op = op_name(site.node)
    return f"{op} must be rewritten for IREE, and the model could not be upgraded from opset {site.opset}"


def first_lacking(site: Site, features: Mapping[str, object]) -> str | None:
    """`features` are those that no way covers, in words, each with whether the node has it."""
    return next(
        (f"{site.node.op_type} is not compiled with {what}" for what, has in features.items() if has), None
    )
