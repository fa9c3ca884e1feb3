"""Puts selected kernels into the graph as opaque nodes, in the place of the nodes that they compute."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passes.folding.editor import Editor, detach, discard
from passes.graph.edges import element_readers
from passes.ops import opaque
from passes.shapes import Expr, Symbol
from workers.iree_backend.kernels.families.kernel import CpuKernel
from workers.iree_backend.kernels.routine import Routine, executable, routine
from workers.iree_backend.kernels.writing.views import Buffer, View, inverse
from workers.iree_backend.link.conventions import WITNESS_MARK, succession_mark
from workers.iree_backend.mlir.elements import tensor_type
from workers.iree_backend.stages.calling import KernelCall, PackedAtLoad, Preparation, Room
from workers.iree_backend.stages.selecting import Selected, symbols_of
from workers.iree_backend.ways.entry import Entry, give_entry
from workers.iree_backend.ways.narrow import held_as

_SLACK = 4
"""Elements past the end of a narrow operand, into which a product's last word may reach."""


@dataclass(frozen=True)
class _Wired:
    kernel: CpuKernel
    text: Routine
    node: ir.Node
    operands: int
    rooms: Sequence[int]
    shape: Sequence[Expr]
    """Of its first result."""


def wire(model: ir.Model, inputs: int, selected: Selected) -> tuple[str, list[ir.Value]]:
    """Returns the kernels' executable, and the witnesses. The graph's inputs past the first `inputs` are weights."""
    graph, names = model.graph, Editor(model).names
    given = {
        v: n
        for n, v in enumerate(graph.inputs[:inputs])
        if element_readers(v) == 1 and not v.is_graph_output()
    }
    returned = {
        selected.handed_over[value].buffer: number
        for number, value in enumerate(graph.outputs)
        if value in selected.handed_over and not element_readers(value)
    }
    shapes = {
        view.buffer: [view.shape[axis] for axis in _order(view)] for view in selected.handed_over.values()
    }
    unneeded = [node for node in graph if node not in selected.kept]
    values = {
        result: ir.Value(name=names.take("kernel")) for each in selected.kernels for result in each.results
    }
    wired, witnesses = [], dict.fromkeys(each.rows for each in selected.narrowed)
    for number, kernel in enumerate(selected.kernels):
        reads, symbols = list(dict.fromkeys(view.buffer for view in kernel.views())), symbols_of(kernel)
        operands = [buffer.source or values[buffer] for buffer in reads]
        dims = [shapes.get(result, [_length(result)]) for result in kernel.results]
        outputs = {result: values[result] for result in kernel.results}
        node = _node(f"kernel{number}", operands, symbols, dims, outputs)
        marks = dict.fromkeys(witnesses, WITNESS_MARK) | {
            result: succession_mark(given[past.source], returned[result])
            for result, past in kernel.successions().items()
            if result in returned and past.source in given
        }
        rooms = {place: result for place, result in enumerate(outputs) if result in marks}
        for place, result in rooms.items():
            memory = ir.Value(name=names.take("room"))
            room = _node(f"room{number}_{place}", [], symbols, [dims[place]], {result: memory})
            room.attributes.add(ir.AttrString(opaque.MARK, marks[result]))
            give_entry(room, Entry(Room()))
            graph[0].prepend(room)
            node.resize_inputs(len(node.inputs) + 1)
            node.replace_input_with(len(node.inputs) - 1, memory)
        graph.append(node)
        text = routine(kernel, reads, symbols, rooms)
        wired.append(_Wired(kernel, text, node, len(operands), list(rooms), dims[0]))
    for value, view in selected.handed_over.items():
        _hand_over(graph, value, values[view.buffer], _order(view))
    for node in unneeded:
        detach(node)
        graph.remove(node)
    graph.sort()
    model.opset_imports[opaque.DOMAIN] = 1
    return _named(wired, graph.inputs[inputs:]), [values[rows] for rows in witnesses]


def _named(wired: Sequence[_Wired], weights: Sequence[ir.Value]) -> str:
    """Equal kernels are one, named for all their nodes so that a profile can tell what it does.

    One that packs weights is named for its text alone: a session shares what such kernels make of one weight.
    """
    nodes: dict[tuple[Routine, str], dict[str, None]] = {}
    for each in wired:
        nodes.setdefault((each.text, each.kernel.signature), {}).update(dict.fromkeys(each.kernel.nodes))
    routines, prepared = {}, []
    known: dict[ir.Value | None, int | Preparation] = {value: number for number, value in enumerate(weights)}
    for number, each in enumerate(wired):
        digest = hashlib.sha256((each.text.export + each.text.function).encode()).hexdigest()
        node, signature, (result, *others) = each.node, each.kernel.signature, each.kernel.results
        if not others and each.operands == len(node.inputs) > 0 and known.keys() >= set(node.inputs):
            name = f"pack_{digest[:24]}"
            kind = tensor_type([dim.constant for dim in each.shape], held_as(result.dtype))
            preparation = Preparation(name, tuple(known[value] for value in node.inputs), kind)
            known[node.outputs[0]] = preparation
            node.resize_inputs(len(preparation.weights()))
            for place, weight in enumerate(preparation.weights()):
                node.replace_input_with(place, weights[weight])
            give_entry(node, Entry(PackedAtLoad(preparation, number)))
            prepared.append(node)
        else:
            own = [
                *filter(str.isalnum, nodes[each.text, signature]),
                *([f"t{signature}"] if signature else []),
            ]
            name = "_".join([each.kernel.family, *own, f"k{digest[:8]}"])
            give_entry(node, Entry(KernelCall(name, each.operands, each.rooms)))
        routines[name] = each.text
    for node in prepared:
        if not node.outputs[0].uses():  # It is only a step of other preparations.
            discard(node)
    return executable(routines)


def _order(view: View) -> tuple[int, ...]:
    order = view.order()
    assert order is not None, "a kernel's result is dense"
    return order


def _length(result: Buffer) -> Expr:
    return result.length + _SLACK * (result.dtype.itemsize < 4)


def _node(
    name: str,
    operands: Sequence[ir.Value],
    symbols: Sequence[Symbol],
    dims: Sequence[Sequence[Expr]],
    outputs: Mapping[Buffer, ir.Value],
) -> ir.Node:
    """After its operands come the values whose dims are its sizes."""
    renamed = {symbol.name: Expr.parse(f"d{place}") for place, symbol in enumerate(symbols)}
    attributes: dict[str, int | list[int] | list[str]] = {
        "dtypes": [int(result.dtype) for result in outputs],
        "shapes": [";".join(str(dim.substitute(renamed)) for dim in shape) for shape in dims],
        "size_operands": [len(operands) + place for place in range(len(symbols))],
        "size_axes": [symbol.index for symbol in symbols],
    }
    return ir.node(
        opaque.OP,
        [*operands, *(symbol.source for symbol in symbols)],
        {key: value for key, value in attributes.items() if value != []},
        domain=opaque.DOMAIN,
        outputs=list(outputs.values()),
        name=name,
    )


def _hand_over(graph: ir.Graph, value: ir.Value, stored: ir.Value, order: Sequence[int]) -> None:
    is_in_order = list(order) == sorted(order)
    node = ir.node(
        "Identity" if is_in_order else "Transpose",
        [stored],
        {} if is_in_order else {"perm": list(inverse(order))},
    )
    producer = value.producer()
    assert producer is not None
    node.name, node.outputs[0].name = producer.name, value.name
    graph.append(node)
    value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
