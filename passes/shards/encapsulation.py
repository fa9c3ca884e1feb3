"""Turns sets of nodes into shards."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from passes.graph.collector import collector_paused
from passes.graph.edges import is_constant, nested_nodes
from passes.shapes import Expr, Facts, ShapeAnalysis
from passes.shards.baking import Baked, bake
from passes.shards.boundary import Boundaries
from passes.shards.constant_roles import roles_of
from passes.shards.order import order_group
from passes.shards.outline import Outline, TracedOutline, trace
from passes.shards.writing import Boundary, write_model

_FORMAT = 1


@dataclass(frozen=True)
class Shard:
    """One distinct computation, free of names and weights.

    `graph` is a serialised ONNX model with inputs `x0`..., then parameters `p0`..., outputs `y0`... and
    nodes `n0`... Facts are None for a value that is no tensor of known rank. `nodes` leaves out Constant
    and Identity.
    """

    graph: bytes = field(repr=False)
    inputs: tuple[Facts | None, ...]
    parameters: tuple[Facts | None, ...]
    outputs: tuple[Facts | None, ...]
    nodes: int
    digest: str


@dataclass(frozen=True)
class Use:
    """One place where a model computes a shard. Every tuple is in the shard's order.

    A Constant node is an operand, and is left out of `nodes` unless the group exists to yield it. Each
    parameter has its tensor in `const_value`; one from a body may share its name with another.
    """

    shard: Shard
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    parameters: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]


class _Group(NamedTuple):
    index_: int
    nodes: tuple[ir.Node, ...]
    outputs: tuple[ir.Value, ...]
    traced: TracedOutline


@collector_paused()
def encapsulate(
    model: ir.Model,
    shapes: ShapeAnalysis,
    groups: Sequence[Sequence[ir.Node]],
    assuming: Callable[[Sequence[ir.Node]], Mapping[str, Expr]] | None = None,
) -> list[Use]:
    """One use for each group, a convex set of the main graph's nodes. Equal groups share their shard.

    `assuming` gives, for a group's nodes, the sizes that its code may take some symbols to have. They enter
    the shard's facts but not its graph, which stays right for all sizes.
    """
    boundaries = Boundaries(model, shapes)
    alike: dict[tuple[Outline, tuple[Boundary, ...], tuple[Boundary, ...]], list[_Group]] = {}
    for index, members in enumerate(groups):
        nodes, outputs = _arranged(members, shapes)
        traced = trace(model, nodes, outputs)
        known = assumed = boundaries.describe([*traced.inputs, *outputs])
        if assuming and (sizes := assuming(nodes)):
            assumed = boundaries.describe([*traced.inputs, *outputs], sizes)
        alike.setdefault((traced.outline, known, assumed), []).append(_Group(index, nodes, outputs, traced))

    uses: dict[int, Use] = {}
    for (outline, known, assumed), twins in alike.items():
        count = len(twins[0].traced.inputs)
        stated = [
            f"y{i}" for i, f in enumerate(known[count:]) if isinstance(f, Facts) and f.value is not None
        ]
        for baked, sharing in bake(roles_of(outline, stated), [twin.traced.tensors for twin in twins]):
            shard = _shard(outline, baked, count, known, assumed)
            for index, nodes, outputs, traced in (twins[i] for i in sharing):
                uses[index] = Use(shard, nodes, traced.inputs, _parameters(traced, baked), outputs)
    return [uses[index] for index in range(len(groups))]


def _arranged(
    group: Sequence[ir.Node], shapes: ShapeAnalysis
) -> tuple[tuple[ir.Node, ...], tuple[ir.Value, ...]]:
    """A group's nodes and outputs, in canonical order."""
    inside = {*group, *(inner for node in group for inner in nested_nodes(node))}
    nodes, exported = [], set()
    for node in group:
        if is_constant(node):
            (value,) = node.outputs
            if not value.is_graph_output() and any(use.node in inside for use in value.uses()):
                continue
        nodes.append(node)
        for value in node.outputs:
            if value.is_graph_output() or any(
                use.node not in inside and use.node.graph is not None for use in value.uses()
            ):
                exported.add(value)
    order = order_group(nodes, exported, shapes)
    return tuple(order), tuple(value for node in order for value in node.outputs if value in exported)


def _parameters(traced: TracedOutline, baked: Baked) -> tuple[ir.Value, ...]:
    lifted = [i for i in range(len(traced.constants)) if i not in baked]
    for i in lifted:
        if traced.constants[i].const_value is None:  # A Constant node's output, which has it no other way.
            traced.constants[i].const_value = traced.tensors[i]
    return tuple(traced.constants[i] for i in lifted)


def _shard(
    outline: Outline, baked: Baked, inputs: int, known: Sequence[Boundary], assumed: Sequence[Boundary]
) -> Shard:
    """Both boundaries list so many `inputs`, and then the outputs."""
    parameters = {
        i: Facts(slot.dtype, tuple(map(str, slot.dims)), None)
        for i, slot in enumerate(outline.slots)
        if i not in baked
    }
    graph = write_model(outline, baked, known[:inputs], parameters, known[inputs:])
    facts = [
        tuple(each if isinstance(each, Facts) else None for each in side)
        for side in (assumed[:inputs], list(parameters.values()), assumed[inputs:])
    ]
    nodes = sum(step.op not in ("Constant", "Identity") for step in outline.steps)
    stated = [[f and [int(f.dtype), f.shape, f.value] for f in side] for side in facts]
    digest = hashlib.sha256(json.dumps([_FORMAT, stated, nodes]).encode() + b"\n" + graph).hexdigest()
    return Shard(graph, facts[0], facts[1], facts[2], nodes, digest)
