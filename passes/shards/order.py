"""The canonical order of a set of nodes: depth first from its last nodes, which are ranked by structure.

Hashes only rank. If two collide, equal clusters may get different digests; different ones never get
the same.
"""

import itertools
import zlib
from collections.abc import Sequence

import onnx_ir as ir

from passes.graph.edges import constant_of, operands, producers
from passes.graph.search import sources_first
from passes.shapes import ShapeAnalysis
from passes.shards.encoding import plain_attributes
from passes.shards.positions import deciding_data

# Each round settles one symmetry and costs a pass over the nodes. Past this, the given order decides.
_SYMMETRY_ROUNDS = 8

_Reads = dict[ir.Node, list[ir.Value]]


def order_group(nodes: Sequence[ir.Node], exported: set[ir.Value], shapes: ShapeAnalysis) -> list[ir.Node]:
    """`nodes`, producers first, in an order that depends only on how they are wired."""
    reads = {node: operands(node) for node in nodes}
    read = {value.producer() for values in reads.values() for value in values}
    sinks = [node for node in nodes if node not in read]
    order = _depth_first(sinks, reads)
    if len(sinks) > 1:
        order = _depth_first(_ranked(sinks, order, reads, exported, shapes), reads)
    return order


def _depth_first(sinks: list[ir.Node], reads: _Reads) -> list[ir.Node]:
    return list(sources_first(sinks, lambda node: producers(reads[node], reads)))


def _ranked(
    sinks: list[ir.Node], order: list[ir.Node], reads: _Reads, exported: set[ir.Value], shapes: ShapeAnalysis
) -> list[ir.Node]:
    colours = {node: _label(node, exported) for node in order}
    outer: dict[ir.Value, int] = {}
    _spread_down(order, reads, colours, outer)
    if _first_tie(sinks, colours) is not None:
        _add_boundary(order, reads, colours, outer, shapes)
    for _ in range(_SYMMETRY_ROUNDS):
        if _first_tie(sinks, colours) is None:
            break
        _spread_up(order, reads, colours, outer)
        _spread_down(order, reads, colours, outer)
        if (twin := _first_tie(sinks, colours)) is not None:
            colours[twin] += 1
    return sorted(sinks, key=colours.__getitem__)


def _first_tie(sinks: list[ir.Node], colours: dict[ir.Node, int]) -> ir.Node | None:
    ranked = sorted(sinks, key=colours.__getitem__)
    return next((a for a, b in itertools.pairwise(ranked) if colours[a] == colours[b]), None)


def _text_hash(described: object) -> int:
    """Unlike `hash` of a string, the same in every process. So is `hash` of a tuple of ints."""
    return zlib.crc32(repr(described).encode())


def _label(node: ir.Node, exported: set[ir.Value]) -> int:
    # The name of a local function is the user's text, so only standard ops go by name.
    op = ("", ()) if node.domain else (node.op_type, plain_attributes(node))
    return _text_hash((op, [v is None for v in node.inputs], [v in exported for v in node.outputs]))


def _add_boundary(
    order: list[ir.Node],
    reads: _Reads,
    colours: dict[ir.Node, int],
    outer: dict[ir.Value, int],
    shapes: ShapeAnalysis,
) -> None:
    """Colours what comes from outside: inputs by their facts, constants by what the shard will hold."""
    for node in order:
        for value in reads[node]:
            if (tensor := constant_of(value)) is not None:
                data = deciding_data(node, value, tensor)
                described = (int(tensor.dtype), tensor.shape.numpy(), data)
                colours[node] = hash((colours[node], _text_hash(described)))
            elif value.producer() not in reads and value not in outer:
                facts = shapes.facts([value])[0]
                outer[value] = _text_hash([getattr(facts, field, "") for field in ("dtype", "shape")])


def _spread_down(
    order: list[ir.Node], reads: _Reads, colours: dict[ir.Node, int], outer: dict[ir.Value, int]
) -> None:
    for node in order:
        parts = [colours[node]]
        for value in reads[node]:
            producer = value.producer()
            if producer is not None and producer in reads:
                parts += (colours[producer], value.index() or 0)
            else:
                parts.append(outer.get(value, 0))
        colours[node] = hash(tuple(parts))


def _spread_up(
    order: list[ir.Node], reads: _Reads, colours: dict[ir.Node, int], outer: dict[ir.Value, int]
) -> None:
    for node in reversed(order):
        for slot, value in enumerate(reads[node]):
            producer = value.producer()
            reader = hash((colours[node], slot))
            if producer is not None and producer in reads:
                colours[producer] += reader
            elif value in outer:
                outer[value] += reader
