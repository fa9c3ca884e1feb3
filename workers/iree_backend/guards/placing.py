"""Puts a shard's guards into its graph, as nodes whose code is in `writing`.

A bad size is refused before anything of that size runs. A bad index is replaced by a good one and noted in a report,
which the module reads when the call is over, so that the device never has to wait for the host.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import chain, takewhile

import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.edges import nested_nodes, operands
from passes.needs import needs_of
from passes.needs.agreements import limits
from passes.needs.origins import origin
from passes.ops import Divisor, Indices, SizeAgreement, opaque
from passes.ops.record.needs import any_of
from passes.shapes import Expr, ShapeAnalysis
from passes.symbolic.naming import is_foreseen
from workers.iree_backend.guards.measuring import Measures
from workers.iree_backend.guards.writing import ElementTest, keep, report, require
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.ways.entry import Entry, give_entry
from workers.iree_backend.ways.procedures import Procedure
from workers.messages.results import Complaint

GUARD = "guard"
"""The name of the nodes that only test."""
_ANY_INTEGER = (Expr.of(-(2**63)), Expr.of(2**63 - 1))


class ShardGuards:
    """Made before any rewrite, since the needs are those of the shard's own ops. `finish` comes after the last."""

    def __init__(self, model: ir.Model, shapes: ShapeAnalysis) -> None:
        self._model, self._graph, self._shapes = model, model.graph, shapes
        self._conditions: dict[SizeAgreement, tuple[Measures, Expr, str]] = {}
        self._tests: dict[Hashable, tuple[ir.Value, ElementTest, Complaint]] = {}
        self._measures = Measures(shapes)
        """Those of the tests."""
        keeping = []
        for node in self._graph:
            if any(needs_of(inner, shapes) for inner in nested_nodes(node)):
                raise NotImplementedError("a node in its body needs a guard")
            for need in needs_of(node, shapes):
                if isinstance(need, SizeAgreement):
                    self._require(node, need)
                    continue
                self._test(node, need)
                # The code for onnxruntime's own ops stays in range by itself.
                keeping += [(node, need)] if isinstance(need, Indices) and not node.domain else []
        for limit, (node,) in limits(shapes).items():
            self._require(node, limit)
        for node, indices in keeping:
            self._keep_in_range(node, indices)
        measures = (self._measures, *(each for each, *_ in self._conditions.values()))
        read = [*(test[0] for test in self._tests.values()), *(r.value for m in measures for r in m.readings)]
        # As outputs they outlive every rewrite, which also puts their replacements in their places.
        self._held = [value for value in dict.fromkeys(read) if not value.is_graph_input()]
        self._outputs = len(self._graph.outputs)
        self._graph.outputs.extend(self._held)

    def finish(self) -> tuple[Complaint, ...]:
        """Returns one complaint for each test that the report can tell of."""
        graph = self._graph
        now = dict(zip(self._held, graph.outputs[self._outputs :], strict=True))
        while len(graph.outputs) > self._outputs:
            graph.outputs.pop()
        order = {node: place for place, node in enumerate(graph)}
        for measures, gap, complaint in self._conditions.values():
            rule = partial(require, gap=gap, complaint=complaint)
            node = self._node(opaque.REQUIRE, [], measures, rule, now)
            makers = [maker for value in operands(node) if (maker := value.producer())]
            # As early as it can stand, so that no fusion can move work of these sizes ahead of it.
            if makers:
                max(makers, key=order.__getitem__).append(node)
            else:
                graph[0].prepend(node)
        if not self._tests:
            return ()
        values, tests, complaints = zip(*self._tests.values(), strict=True)
        node = self._node(opaque.REPORT, values, self._measures, partial(report, tests=tests), now)
        # IREE submits the work before an allocation apart. So the report's follows the others, ahead of all work.
        if all(value.is_graph_input() for value in operands(node)):
            next(each for each in graph if opaque.MARK not in each.attributes).prepend(node)
        else:
            graph.append(node)
        graph.outputs.append(node.outputs[0])
        return complaints

    def _require(self, node: ir.Node, need: SizeAgreement) -> None:
        if need not in self._conditions and not all(is_foreseen(symbol.name) for symbol in need.symbols()):
            measures = Measures(self._shapes)
            gap = measures.of(need.left - need.right, node, self._before(node))
            rule = need.rule or "the sizes of its operands do not fit"
            self._conditions[need] = measures, gap, f"{_named(node)}: {rule}"

    def _test(self, node: ir.Node, need: Indices | Divisor) -> None:
        given, is_index = self._shapes.view(node), isinstance(need, Indices)
        indices = need if isinstance(need, Indices) else Indices(need.place, (_ANY_INTEGER,))
        value = node.inputs[need.place]
        assert value is not None
        if len(indices.ranges) == 1 and not indices.only_first:
            value = origin(value, self._shapes)  # It is the smallest, and the likeliest to be in memory.
        count = any_of(given[need.place])
        if (key := (value, count, indices.ranges, indices.exempt, indices.only_first)) in self._tests:
            return

        def measured(expr: Expr) -> Expr:
            return self._measures.of(expr, node, self._before(node))

        ranges = [(measured(least), measured(limit)) for least, limit in indices.ranges] if is_index else []
        test = ElementTest(ranges, indices.exempt, indices.only_first, measured(count))
        place = self._graph.inputs.index(value) if value.is_graph_input() else -1
        self._tests[key] = value, test, Complaint(_named(node), indices.what if is_index else "", place)

    def _keep_in_range(self, node: ir.Node, need: Indices) -> None:
        measures, tensors = Measures(self._shapes), [*operands(node), *self._before(node)]
        ranges = [
            (measures.of(least, node, tensors), measures.of(limit, node, tensors))
            for least, limit in need.ranges
        ]
        rule = partial(keep, test=ElementTest(ranges, need.exempt, need.only_first, Expr.of(1)))
        node.prepend(kept := self._node(opaque.KEEP, [node.inputs[need.place]], measures, rule, {}))
        kept.name = node.name
        node.replace_input_with(need.place, kept.outputs[0])

    def _before(self, node: ir.Node) -> Iterator[ir.Value]:
        earlier = takewhile(lambda each: each is not node, self._graph)
        return chain(self._graph.inputs, (value for each in earlier for value in each.outputs if value.name))

    def _node(
        self,
        op: str,
        tested: Sequence[ir.Value | None],
        measures: Measures,
        rule: Callable[..., Array],
        now: dict[ir.Value, ir.Value],
    ) -> ir.Node:
        """After what it tests come the values that give its sizes."""
        self._model.opset_imports[opaque.DOMAIN] = 1
        read = [*tested, *(each.value for each in measures.readings)]
        output = ir.Value(name=Editor(self._model).names.take(op.lower()))
        inputs = [value and now.get(value, value) for value in read]
        node = ir.node(op, inputs, domain=opaque.DOMAIN, outputs=[output], name=GUARD)
        give_entry(node, Entry(Procedure(partial(rule, measures=measures))))
        return node


def _named(node: ir.Node) -> str:
    return f"{node.name} {node.op_type}"
