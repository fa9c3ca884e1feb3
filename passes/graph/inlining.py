"""Replaces each call of a local function with its body, in time linear in the result."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from passes.graph.edges import GraphError, bodies, nested_nodes
from passes.graph.names import NamePool


def inline_functions(model: ir.Model) -> None:
    """In place. As in onnxruntime, a body is read in the model's opsets, whichever the function imports."""
    callees_first(model)
    inliner = _Inliner(model)
    graphs = [model.graph]
    while graphs:
        for node in graphs.pop():  # The iterator goes on to the nodes that take a call's place.
            if (function := model.functions.get(node.op_identifier())) is not None:
                inliner.inline(node, function)
            elif node.attributes:
                graphs += bodies(node)
    model.functions.clear()


def callees_first(model: ir.Model) -> list[ir.OperatorIdentifier]:
    """Raises GraphError if a function calls itself."""

    def calls(function: ir.Function) -> Iterator[ir.OperatorIdentifier]:
        for node in function:
            for each in (node, *nested_nodes(node)):
                if each.op_identifier() in model.functions:
                    yield each.op_identifier()

    callees = {identifier: list(calls(function)) for identifier, function in model.functions.items()}
    try:
        return list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(name for _, name, _ in reversed(error.args[1]))
        raise GraphError(
            f"a function calls itself: {cycle}; ONNX allows no recursion, so use a Loop"
        ) from None


class _Inliner:
    def __init__(self, model: ir.Model) -> None:
        self._opsets = model.opset_imports
        self._names, self._node_names = NamePool.of_values(model.graph), NamePool.of_nodes(model.graph)
        # Of the call that is being inlined:
        self._copies: dict[ir.Value, ir.Value | None] = {}
        self._arguments: Mapping[str, ir.Attr] = {}
        self._metadata: Mapping[str, str] = {}

    def inline(self, call: ir.Node, function: ir.Function) -> None:
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise GraphError(f'a call has more inputs or outputs than its function "{function.name}"')
        for domain, version in function.opset_imports.items():
            self._opsets.setdefault(domain, version)
        defaults = {name: each for name, each in function.attributes.items() if each.value is not None}
        self._arguments, self._metadata = {**defaults, **call.attributes}, call.metadata_props
        self._copies = dict.fromkeys(function.inputs) | dict(zip(function.inputs, call.inputs, strict=False))
        nodes = self._copy_nodes(list(function))
        unclaimed = {value for node in nodes for value in node.outputs}
        for output, returned in zip(call.outputs, function.outputs, strict=False):
            if not output.name:
                continue
            result = self._copies.get(returned)
            if result is None:
                raise GraphError(f'nothing makes the output "{returned.name}" of function "{function.name}"')
            if result not in unclaimed:  # An argument, or a value that is returned twice.
                nodes.append(ir.node("Identity", [result], name=self._node_names.take("Identity")))
                result = nodes[-1].outputs[0]
            unclaimed.discard(result)
            result.name = output.name
            if output.type is not None:
                result.type, result.shape = output.type, output.shape
            result.metadata_props.update(output.metadata_props)
            output.replace_all_uses_with(result, replace_graph_outputs=True)
        assert call.graph is not None
        call.graph.insert_after(call, nodes)
        call.graph.remove(call, safe=True)

    def _copy_nodes(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        """Results come first, since nodes need not be sorted."""
        results = [[self._copy_value(value) for value in node.outputs] for node in nodes]
        return [
            ir.Node(
                node.domain,
                node.op_type,
                [None if value is None else self._copies.get(value, value) for value in node.inputs],
                [copy for each in node.attributes.values() if (copy := self._copy_attribute(each))],
                overload=node.overload,
                outputs=outputs,
                name=self._node_names.take(node.name or "node"),
                metadata_props={**self._metadata, **node.metadata_props},
            )
            for node, outputs in zip(nodes, results, strict=True)
        ]

    def _copy_value(self, value: ir.Value) -> ir.Value:
        name = self._names.take(value.name) if value.name else value.name
        copy = ir.Value(name=name, type=value.type, shape=value.shape, const_value=value.const_value)
        self._copies[value] = copy
        return copy

    def _copy_attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        """None for a reference to an attribute that the call leaves out."""
        name = attribute.name
        if attribute.ref_attr_name is not None:
            if attribute.ref_attr_name not in self._arguments:
                return None
            attribute = self._arguments[attribute.ref_attr_name]
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(name, self._copy_graph(attribute.value))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(name, [self._copy_graph(graph) for graph in attribute.value])
        return attribute if attribute.name == name else ir.Attr(name, attribute.type, attribute.value)

    def _copy_graph(self, graph: ir.Graph) -> ir.Graph:
        own = {
            value: self._copy_value(value)
            for value in dict.fromkeys((*graph.inputs, *graph.initializers.values()))
        }
        nodes = self._copy_nodes(list(graph))
        outputs = []
        for value in graph.outputs:
            copy = self._copies.get(value, value)
            if value.graph is not graph or copy is None:  # A value can be the output of only its own graph.
                name = self._names.take(value.name or "result")
                nodes.append(ir.node("Identity", [copy], outputs=[ir.Value(name=name, type=value.type)]))
                copy = nodes[-1].outputs[0]
            outputs.append(copy)
        return ir.Graph(
            [own[value] for value in graph.inputs],
            outputs,
            nodes=nodes,
            initializers=[own[value] for value in graph.initializers.values()],
            name=graph.name,
        )
