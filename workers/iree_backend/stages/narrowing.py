"""Settles which of a shard's weights its kernels take in 8 bits. A parameter is narrow for all its readers or none."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from farm_runtime.bundle.narrowing import NarrowMatrix
from farm_runtime.bundle.precision import Precision
from passes.graph.edges import operands
from passes.shapes import Facts
from passes.shards import Shard
from workers.iree_backend.kernels.selection.planner import NarrowedProduct
from workers.iree_backend.mlir.elements import UINT8
from workers.iree_backend.stages.selecting import Selected
from workers.messages.results import Narrowing, Witness


def misfits(graph: ir.Graph, selected: Selected) -> set[str]:
    """The narrowed products whose weights are also read as floats, or along their other axis."""
    wide = {*graph.outputs, *(value for node in selected.kept for value in operands(node))}
    read = {view.buffer for kernel in selected.kernels for view in kernel.views()}
    depths = {(each.weights, each.axis) for each in selected.narrowed}
    return {
        each.node
        for each in selected.narrowed
        if each.weights in read or each.weights.source in wide or (each.weights, -3 - each.axis) in depths
    }


def narrowing_of(
    precision: Precision, products: Sequence[NarrowedProduct], parameters: Sequence[ir.Value]
) -> Narrowing:
    places: dict[ir.Value | None, int] = {value: place for place, value in enumerate(parameters)}
    witnesses = []
    for rows, depth in {each.rows: each.depth for each in products}.items():
        own = [each for each in products if each.rows is rows]
        weights = {places[each.weights.source] for each in own}
        is_alone = weights.isdisjoint(places[each.weights.source] for each in products if each not in own)
        witnesses.append(
            Witness(
                nodes=tuple(each.node for each in own),
                depth=depth,
                dtype=rows.dtype.numpy().name,
                own_weights=tuple(sorted(weights)) if is_alone else (),
            )
        )
    axes = {places[each.weights.source]: each.axis for each in products}
    return Narrowing(precision=precision, weights=axes, witnesses=tuple(witnesses))


def with_narrowed_weights(shard: Shard, graph: ir.Graph, narrowing: Narrowing) -> Shard:
    """Makes bytes of those parameters, in the graph too."""
    parameters = list(shard.parameters)
    for place, axis in narrowing.weights.items():
        value = graph.inputs[len(shard.inputs) + place]
        assert value.shape is not None
        length = NarrowMatrix(value.shape.numpy(), axis).length
        value.type, value.shape = ir.TensorType(UINT8), ir.Shape([length])
        parameters[place] = Facts(UINT8, (str(length),), None)
    return replace(shard, parameters=tuple(parameters))
