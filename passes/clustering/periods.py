"""Proposes repeats: stretches of the node order whose labels equal those one period earlier."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from passes.clustering.candidates import Standing
from passes.clustering.dataflow import NONE, Dataflow
from passes.graph.edges import bodies, canonical_order, constant_of
from passes.ops import op_name, record_named
from passes.shards.encoding import plain_attributes
from passes.shards.positions import deciding_data

# Contexts of 4, 16 and 64 labels: a short one finds small blocks, a long one sees past likenesses in a block.
_CONTEXT_ROUNDS = 3


class Run(NamedTuple):
    """Each label from `start` up to `stop` equals the one `period` places before it."""

    period: int
    start: int
    stop: int


def labels_of(flow: Dataflow, standings: list[Standing]) -> list[int]:
    """Equal numbers for nodes that could stand at the same place of one shard."""
    numbers: dict[Hashable, int] = {}
    labels = []
    for node, reads, sources, standing in zip(flow.nodes, flow.reads, flow.sources, standings, strict=True):
        op = op_name(node)
        constants = []
        for slot, source in enumerate(sources):
            if source == NONE and (tensor := constant_of(reads[slot])) is not None:
                data = deciding_data(node, reads[slot], tensor) if record_named(op).deciding else b""
                constants.append((slot, tensor.dtype, tensor.shape.dims, data))
        attributes = plain_attributes(node)
        held = () if len(attributes) == len(node.attributes) else _body_ops(node)
        treatment = (standing.refusal is None, standing.scope, standing.forced)
        label = (op, attributes, held, len(sources), tuple(constants), treatment)
        labels.append(numbers.setdefault(label, len(numbers)))
    return labels


def _body_ops(node: ir.Node) -> tuple[str, ...]:
    return tuple(inner.op_type for body in bodies(node) for inner in canonical_order(body))


def runs_in(labels: list[int]) -> list[Run]:
    """The longest run around each place whose context has occurred before."""
    found: set[Run] = set()
    contexts = labels
    for reach in (4**i for i in range(_CONTEXT_ROUNDS)):
        shifted = (itertools.islice(contexts, k * reach, None) for k in range(4))
        contexts = list(map(hash, zip(*shifted, strict=False)))
        found.update(_runs(labels, contexts))
    return sorted(found)


def _runs(labels: list[int], contexts: list[int]) -> Iterator[Run]:
    last_seen: dict[int, int] = {}
    known_until: dict[int, int] = {}
    for place, context in enumerate(contexts):
        period = place - last_seen.get(context, place)
        last_seen[context] = place
        if period and place >= known_until.get(period, 0):
            start = stop = place
            while start > period and labels[start - 1] == labels[start - 1 - period]:
                start -= 1
            while stop < len(labels) and labels[stop] == labels[stop - period]:
                stop += 1
            known_until[period] = stop
            yield Run(period, start, stop)
