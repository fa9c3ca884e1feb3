"""Lets images cross the cuts with their channels last, which is how the kernels write and read them."""

import itertools
import operator
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from passes.folding.editor import Editor
from passes.ops import Trait, record_of
from passes.shapes import Expr, ShapeAnalysis, Unknown
from workers.planning.cutting.cut import Cut
from workers.planning.preparing.prepare import VariantGraph


def with_channels_last(graph: VariantGraph, cuts: Sequence[Cut]) -> list[Cut]:
    """Each such image gets a Transpose on both sides of the cut. To the kernels those are views, and move nothing."""
    clusters = {place: list(each) for place, each in enumerate(cuts) if isinstance(each, tuple)}
    homes = {node: place for place, nodes in clusters.items() for node in nodes}
    channels = _channel_axes(homes, graph.shapes)
    editor = Editor(graph.model) if channels else None

    def transposed(value: ir.Value, order: Sequence[int], ahead_of: ir.Node, like: ir.Node) -> ir.Value:
        assert editor
        result = editor.add(ahead_of, "Transpose", [value], perm=order)
        node = result.producer()
        assert node
        node.metadata_props.update(like.metadata_props)
        clusters[homes[like]].append(node)
        return result

    for value, axis in channels.items():
        maker, shape = value.producer(), graph.shapes.shape(value)
        assert maker and not isinstance(shape, Unknown)
        uses = [use for use in value.uses() if homes.get(use.node) != homes[maker]]
        stays_compiled = all(use.node in homes and use.node.graph is maker.graph for use in uses)
        moves = any(size.constant != 1 for size in shape[axis + 1 :])
        if not (uses and stays_compiled and moves) or value.is_graph_output():
            continue
        order = [*range(axis), *range(axis + 1, len(shape)), axis]
        turn = {node: number for number, node in enumerate(maker.graph or ())}
        uses.sort(key=lambda use: turn[use.node])
        stored, restored = transposed(value, order, uses[0].node, maker), {}
        for reader, position in uses:
            if homes[reader] not in restored:
                restored[homes[reader]] = transposed(
                    stored, list(map(order.index, sorted(order))), reader, reader
                )
            reader.replace_input_with(position, restored[homes[reader]])
    return [tuple(clusters[place]) if place in clusters else each for place, each in enumerate(cuts)]


def _channel_axes(nodes: Iterable[ir.Node], shapes: ShapeAnalysis) -> dict[ir.Value, int]:
    """Follows the channels of each convolution's result, as far as a guess goes. A wrong one only costs time."""
    axes: dict[ir.Value, int] = {}
    counts: dict[ir.Value, Expr] = {}
    """Of the elements up to and along the channels' axis. That outlasts a reshape which hides the axis for a while."""
    for node in nodes:
        record, source = record_of(node), next((value for value in node.inputs if value in counts), None)
        if record.has(Trait.MEASURES) or not (source or record.has(Trait.CONVOLVES)):
            continue
        for value in node.outputs:
            if isinstance(shape := shapes.shape(value), Unknown) or len(shape) < 3:
                continue
            leading = list(itertools.accumulate(shape, operator.mul))
            if source is None or record.has(Trait.CONVOLVES):
                axes[value] = 1
            elif record.has(Trait.CONTRACTION):
                axes[value] = len(shape) - 1
            elif source in axes and node.op_type == "Transpose":
                axes[value] = list(node.attributes.get_ints("perm") or range(len(shape))[::-1]).index(
                    axes[source]
                )
            elif source in axes and not record.has(Trait.LAYOUT):
                axes[value] = min(axes[source], len(shape) - 1)
            elif counts[source] in leading:
                axes[value] = leading.index(counts[source])
            counts[value] = leading[axes[value]] if value in axes else counts[source or value]
    return axes
