"""The cost model: rough seconds of compile time, from the graph alone.

It only has to tell a block that is worth a compile of its own from one that is not.
"""

import math

import onnx_ir as ir

from passes.graph.edges import nested_nodes
from passes.ops import record_of

COMPILE_START = 0.5
"""What a compile costs before any work."""

USE = 0.03
"""What each use of a shard costs, in planning and in the link."""

SHAPE_ARITHMETIC = 0.002
"""In place of its op's cost, for a node that only prepares a weight or computes a shape."""

MOST_CONTRACTIONS = 40
"""IREE keeps little more than one core busy, so two workers finish a cluster with more of them sooner."""
NEW_KERNEL = 6
"""How many times longer a product takes to compile than a further copy of it in the same cluster."""


def node_costs(model: ir.Model, nodes: list[ir.Node]) -> list[float]:
    """Each node's cost, with that of its bodies and of the function that it calls."""
    of_function: dict[ir.OperatorIdentifier, float] = {}

    def own(node: ir.Node) -> float:
        if model.functions and (identifier := node.op_identifier()) in model.functions:
            if identifier not in of_function:
                of_function[identifier] = math.fsum(map(total, model.functions[identifier]))
            return of_function[identifier]
        return record_of(node).cost

    def total(node: ir.Node) -> float:
        return own(node) + math.fsum(map(own, nested_nodes(node))) if node.attributes else own(node)

    return [total(node) for node in nodes]


def blocks_per_cluster(block: float, count: int) -> int:
    """How many of `count` equal blocks in a row to compile as one.

    One, if a block outweighs the start of a compile. Otherwise the k that about minimises
    `k * block + count / k * USE`, as a power of two so that a few more blocks seldom change it.
    """
    if block >= COMPILE_START:
        return 1
    best = max(2 * COMPILE_START / block, math.sqrt(count * USE / block))
    return 1 << math.ceil(math.log2(best))


def is_worth_cutting(block: float, count: int, remainders: int, whole_graph: float) -> bool:
    """Whether to make `count` equal blocks clusters of their own, and compile `remainders` more for that.

    A block that makes up much of its graph is cut even where that gains nothing: a model of two layers
    then shares its cache entries with the same model of twenty.
    """
    if count < 2 or block < COMPILE_START:
        return False
    return (count - 1) * block >= remainders * COMPILE_START or 4 * count * block >= whole_graph


def is_better_in_parts(block: float, part: float, count: int) -> bool:
    """Whether a block that holds `count` equal parts compiles sooner as one part and some odd pieces."""
    if count == 2:  # A decoder's layer, with its two attentions, is better whole; two layers are not.
        return 2 * part >= 0.95 * block
    return (count - 1) * part >= 3 * COMPILE_START
