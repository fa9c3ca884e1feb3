"""What a node reads. A value that a body captures from an outer scope is an operand like any other."""

from collections.abc import Callable, Container, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from passes.graph.search import sources_first

_BODY_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_LITERAL_TYPES = {
    "value_int": ir.DataType.INT64,
    "value_float": ir.DataType.FLOAT,
    "value_string": ir.DataType.STRING,
}


class GraphError(ValueError):
    """The model is no valid graph: it has a cycle, or a function that calls itself."""


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The graphs in a node's attributes, ordered by attribute name."""
    held = [a for a in node.attributes.values() if a.type in _BODY_TYPES and not a.is_ref()]
    if not held:
        return []
    return [
        graph
        for attribute in sorted(held, key=lambda a: a.name)
        for graph in ([attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value)
    ]


def nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """Every node in a node's bodies, at any depth."""
    for body in bodies(node):
        for inner in body:
            yield inner
            yield from nested_nodes(inner)


def all_values(main: ir.Graph) -> list[ir.Value]:
    """The inputs and initializers of a graph and of its bodies, then all that their nodes make."""
    graphs = [main, *main.subgraphs()]
    given = [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
    return given + [value for graph in graphs for node in graph for value in node.outputs]


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def element_readers(value: ir.Value) -> int:
    """How many of its uses read more than its shape."""
    return sum(use.node.op_type != "Shape" for use in value.uses())


def operands(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, skipped ones left out, then its captured values."""
    inputs = [value for value in node.inputs if value is not None]
    return inputs + captures(node) if node.attributes else inputs


def captures(node: ir.Node) -> list[ir.Value]:
    """The outer values that a node's bodies read, each once, whatever the order of the bodies' nodes."""
    found: dict[ir.Value, None] = {}
    for body in bodies(node):
        reads = walk(list(body.outputs), set(body))
        own = {*body.inputs, *body.initializers.values(), *(v for inner in reads for v in inner.outputs)}
        read = [value for values in reads.values() for value in values] + list(body.outputs)
        found.update((value, None) for value in read if value not in own)
    return list(found)


def canonical_order(graph: ir.Graph) -> list[ir.Node]:
    """The live nodes of an acyclic graph, producers first, in an order blind to names and file order."""
    return post_order(list(graph.outputs), set(graph))


def post_order(roots: list[ir.Value], within: set[ir.Node]) -> list[ir.Node]:
    """The nodes of `within` that `roots` depend on, depth first in operand order, producers first."""
    return list(walk(roots, within))


def walk(
    roots: Iterable[ir.Value], within: set[ir.Node], on_cycle: Callable[[list[ir.Node]], object] | None = None
) -> dict[ir.Node, list[ir.Value]]:
    """Post-order, with each node's operands: finding those twice would double the cost at every depth."""
    reads: dict[ir.Node, list[ir.Value]] = {}

    def sources(node: ir.Node) -> list[ir.Node]:
        reads[node] = operands(node)
        return producers(reads[node], within)

    return {node: reads[node] for node in sources_first(producers(roots, within), sources, on_cycle)}


def producers(values: Iterable[ir.Value], within: Container[ir.Node]) -> list[ir.Node]:
    return [node for value in values if (node := value.producer()) is not None and node in within]


def constant_of(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a Constant node. A graph input's default is no constant."""
    producer = value.producer()
    if producer is None:
        return None if value.is_graph_input() else value.const_value
    if not is_constant(producer):
        return None
    return next((attribute_tensor(*held) for held in producer.attributes.items()), None)


def attribute_tensor(name: str, attribute: ir.Attr) -> ir.TensorProtocol | None:
    """The tensor that a Constant's attribute stands for, unless it is sparse."""
    if name == "value":
        tensor: ir.TensorProtocol = attribute.value  # as_tensor() checks a protocol, which is slow
        return tensor
    dtype = _LITERAL_TYPES.get(name.removesuffix("s"))
    if dtype == ir.DataType.STRING:  # `ir.tensor` fails on strings when it is told their type.
        return ir.StringTensor(np.strings.encode(np.array(attribute.value, str)))
    return None if dtype is None else ir.tensor(attribute.value, dtype=dtype)


def is_constant(node: ir.Node) -> bool:
    """Whether a node is a Constant that holds its own value, rather than a function's attribute."""
    return (
        node.op_type == "Constant"
        and node.domain == ""
        and not any(attribute.is_ref() for attribute in node.attributes.values())
    )
