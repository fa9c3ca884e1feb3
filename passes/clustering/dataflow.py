"""A graph as lists of integers, in the one order that every later step works along."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passes.clustering import costs
from passes.graph.edges import constant_of, is_constant
from passes.graph.search import sources_first
from passes.ops import Trait, record_of
from passes.shards.positions import decides

NONE = -1

_LONGEST_FUSED_TAIL = 8


@dataclass(frozen=True)
class Dataflow:
    """Node i is `nodes[i]`. Producers come first.

    The order is depth first from the outputs, deepest operand first. So the main path of a network comes
    in sequence, each side branch stands just before its first reader, and a repeated block is a repeated
    stretch. Constant nodes count as initializers and are not listed, unless one is a graph output.
    """

    nodes: list[ir.Node]
    reads: list[list[ir.Value]]
    sources: list[list[int]]  # for each of `reads`, its producer or NONE
    readers: list[list[int]]  # distinct, ascending
    leaders: list[int]  # for a weight's preparation or private shape arithmetic, the node it serves
    glue: list[tuple[int, int]]  # edges that cost run time if cut
    costs: list[float]


def dataflow_of(
    model: ir.Model, live: dict[ir.Node, list[ir.Value]], results: Sequence[ir.Value] | None = None
) -> Dataflow:
    nodes = [node for node in live if not is_constant(node) or node.outputs[0].is_graph_output()]
    reads = [live[node] for node in nodes]
    sources = _sources(nodes, reads)
    leaders = _leaders(nodes, reads, sources)
    index: dict[ir.Node | None, int] = {node: i for i, node in enumerate(nodes)}
    results = model.graph.outputs if results is None else results
    roots = [index[value.producer()] for value in results if value.producer() in index]
    order = _deepest_first(roots, sources, leaders)

    renumbered = [NONE] * (len(order) + 1)  # The spare last entry maps NONE to itself.
    for new, old in enumerate(order):
        renumbered[old] = new
    nodes, reads = [nodes[i] for i in order], [reads[i] for i in order]
    sources = [[renumbered[source] for source in sources[i]] for i in order]
    leaders = [renumbered[leaders[i]] for i in order]
    readers = _readers(sources)
    seconds = [
        cost if leader == NONE else min(cost, costs.SHAPE_ARITHMETIC)
        for cost, leader in zip(costs.node_costs(model, nodes), leaders, strict=True)
    ]
    return Dataflow(nodes, reads, sources, readers, leaders, _glue(nodes, sources, readers, leaders), seconds)


def _sources(nodes: list[ir.Node], reads: list[list[ir.Value]]) -> list[list[int]]:
    index: dict[ir.Node | None, int] = {node: i for i, node in enumerate(nodes)}
    return [[index.get(value.producer(), NONE) for value in values] for values in reads]


def _readers(sources: list[list[int]]) -> list[list[int]]:
    readers: list[list[int]] = [[] for _ in sources]
    for reader, produced_by in enumerate(sources):
        for source in produced_by:
            if source != NONE and (not readers[source] or readers[source][-1] != reader):
                readers[source].append(reader)
    return readers


def _leaders(nodes: list[ir.Node], reads: list[list[ir.Value]], sources: list[list[int]]) -> list[int]:
    """A node follows another if it serves that one alone, and is made of constants or computes its shape."""
    of_constants: set[int] = set()
    of_shapes: set[int] = set()
    for i, node in enumerate(nodes):
        if (record := record_of(node)).has(Trait.MEASURES):
            of_shapes.add(i)
        elif all(
            constant_of(value) is not None
            if source == NONE
            else source in of_constants or source in of_shapes
            for value, source in zip(reads[i], sources[i], strict=True)
        ):
            if of_shapes.isdisjoint(sources[i]):
                of_constants.add(i)
            elif record.has(Trait.SHAPE_ARITHMETIC):
                of_shapes.add(i)

    leaders = [NONE] * len(nodes)
    served: dict[int, set[int]] = {i: set() for i in of_constants | of_shapes}
    for i in reversed(range(len(nodes))):
        if len(served.get(i, ())) == 1:
            (leaders[i],) = served[i]
        for value, source in zip(reads[i], sources[i], strict=True):
            if source in served:
                is_data = source in of_shapes and leaders[i] == NONE and not decides(nodes[i], value)
                served[source].add(NONE if is_data else i if leaders[i] == NONE else leaders[i])
    return leaders


def _deepest_first(roots: list[int], sources: list[list[int]], leaders: list[int]) -> list[int]:
    depth = [0] * (len(sources) + 1)
    for i, produced_by in enumerate(sources):
        depth[i] = max([depth[source] for source in produced_by], default=0) + (leaders[i] == NONE)
    urgency = [-d if leader == NONE else 0 for d, leader in zip(depth, [*leaders, NONE], strict=True)]

    def in_turn(nodes: list[int]) -> list[int]:
        return sorted([node for node in nodes if node != NONE], key=urgency.__getitem__)

    return list(sources_first(in_turn(roots), lambda node: in_turn(sources[node])))


def _glue(
    nodes: list[ir.Node], sources: list[list[int]], readers: list[list[int]], leaders: list[int]
) -> list[tuple[int, int]]:
    glue = [(i, leader) for i, leader in enumerate(leaders) if leader != NONE]
    records = list(map(record_of, nodes))
    is_fusible = [
        record.has(Trait.FUSIBLE) or leader != NONE for record, leader in zip(records, leaders, strict=True)
    ]
    since_kernel: dict[int, int] = {}
    for i, node in enumerate(nodes):
        if records[i].has(Trait.CONTRACTION):
            since_kernel[i] = 0
        elif is_fusible[i]:
            for source in filter(since_kernel.__contains__, sources[i]):
                # A value with several readers is stored anyway, unless they are parts of one activation.
                last = readers[source][-1]
                is_fused = len(readers[source]) == 1 or (
                    last - source <= _LONGEST_FUSED_TAIL and all(is_fusible[source + 1 : last + 1])
                )
                if is_fused and since_kernel[source] < _LONGEST_FUSED_TAIL:
                    since_kernel[i] = since_kernel[source] + 1
                    glue.append((source, i))
        if node.op_type in ("DequantizeLinear", "DynamicQuantizeLinear") and len(readers[i]) == 1:
            glue.append((i, readers[i][0]))
        if node.op_type == "InstanceNormalization":  # Between two reshapes, it is one group norm.
            glue += [
                (source, i)
                for source in sources[i][:1]
                if source != NONE and nodes[source].op_type == "Reshape"
            ]
            glue += [(i, reader) for reader in readers[i] if nodes[reader].op_type == "Reshape"]
    return glue
