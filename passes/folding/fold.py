"""The pass: one sweep from consumers to producers, so that nothing is built only to be dropped."""

import onnx_ir as ir

from passes.folding.branches import inline_known_branches
from passes.folding.editor import Editor, detach
from passes.folding.no_ops import drop_empty_operands, passed_on
from passes.folding.operands import is_symbolic, rebuild_operands, settle_reshape, spell_out_stretches
from passes.graph.edges import bodies, canonical_order, constant_of, is_read, nested_nodes, operands
from passes.ops import Trait, op_name, record_of
from passes.shapes import ShapeAnalysis
from passes.shapes.least_sizes import assume_that_pools_fit, learn_least_sizes
from passes.symbolic.expr import ONE


def fold_shapes(model: ir.Model, earlier: ShapeAnalysis | None = None) -> ShapeAnalysis:
    """Removes what shapes alone decide, in place, and returns an analysis of the result.

    It keeps the limits of an `earlier` one, on which the graph may rest. Raises ShapeError if a node's operands
    cannot fit it.
    """
    graph = model.graph
    if model.ir_version < 4:  # where initializers had to be inputs too, yet could not be fed
        fed = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(fed)
        model.ir_version = 4
    analysis, editor = ShapeAnalysis(model), Editor(model)
    analysis.limits.update(earlier.limits if earlier else {})
    while True:
        order = canonical_order(graph)
        for node in order:
            analysis.info(node.outputs[0])
        learn_least_sizes(order, analysis)
        if not inline_known_branches(order, analysis, editor):
            break
        analysis.reset()
    if analysis.has_data_dependent_sizes():
        assume_that_pools_fit(order, analysis)
    _Sweep(analysis, editor).run(graph, order)
    if not _is_sorted(graph):
        graph.sort()
    if analysis.has_data_dependent_sizes():  # whose sources may be gone
        analysis.reset()
    return analysis


class _Sweep:
    def __init__(self, analysis: ShapeAnalysis, editor: Editor) -> None:
        self._analysis = analysis
        self._editor = editor

    def run(self, graph: ir.Graph, order: list[ir.Node]) -> None:
        live = set(order)
        removed = [node for node in graph if node not in live]
        for node in removed:
            _release(node)
        for node in reversed(order):
            if not any(map(is_read, node.outputs)) or self._rewrite(node):
                _release(node)
                removed.append(node)
        graph.remove(removed)
        for name, value in list(graph.initializers.items()):
            if not is_read(value) and not value.is_graph_input():
                del graph.initializers[name]

    def _rewrite(self, node: ir.Node) -> bool:
        """Returns whether the node is no longer needed."""
        analysis, editor = self._analysis, self._editor
        op, record = op_name(node), record_of(node)
        if op == "Constant":
            return node.graph is editor.main and self._lift(node)
        if op == "Concat":
            drop_empty_operands(node, analysis)
        if (source := passed_on(node, analysis, editor.opset)) is not None:
            if op == "Identity" and node.outputs[0].is_graph_output() and not _can_stand_in(source, node):
                return False
            self._replace(node.outputs[0], source, node)
            return True
        if self._fold_contents(node):
            return True
        if op == "CastLike" and (dtype := analysis.info(node.outputs[0]).dtype) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes.add(ir.AttrInt64("to", int(dtype)))
        elif op == "Where" and self._steps_down(node):
            condition, _, quotient = node.inputs
            step = editor.add(node, "Cast", [condition], to=int(ir.DataType.INT64))
            node.op_type = "Sub"
            node.resize_inputs(2)
            node.replace_input_with(0, quotient)
            node.replace_input_with(1, step)
        elif op == "Reshape":
            settle_reshape(node, analysis, editor)
        elif record.has(Trait.RESIZES):
            self._fold_scales(node)
        elif record.has(Trait.BROADCASTS) and not is_symbolic(analysis.info(node.outputs[0])):
            spell_out_stretches(node, analysis, editor)
        elif record.has(Trait.CONTROL):
            for body in bodies(node):
                self.run(body, canonical_order(body))
        if not all(is_symbolic(analysis.info(output)) for output in node.outputs):
            rebuild_operands(node, analysis, editor)
        return False

    def _steps_down(self, node: ir.Node) -> bool:
        """TorchScript's floor division ends in `Where(c, q - 1, q)`. No mask leads a chain of those down each side."""
        _, lower, quotient = node.inputs
        maker, info = lower.producer() if lower else None, self._analysis.info
        if (
            maker is None
            or op_name(maker) != "Sub"
            or maker.inputs[0] is not quotient
            or maker.inputs[1] is None
        ):
            return False
        step, result = info(maker.inputs[1]), info(node.outputs[0])
        is_one = step.shape == () and step.integers() == (ONE,)
        return is_one and result.dtype == ir.DataType.INT64 and not is_symbolic(result)

    def _lift(self, node: ir.Node) -> bool:
        output = node.outputs[0]
        if (tensor := constant_of(output)) is None:
            return False
        name = output.name or ""
        if output.is_graph_output() or not name:
            name = self._editor.names.take("folded_constant")
        self._replace(output, self._editor.initializer(name, tensor), node)
        return True

    def _fold_contents(self, node: ir.Node) -> bool:
        known = []
        for output in node.outputs:
            info = self._analysis.info(output)
            if info.elements is not None and not info.from_weight and (array := info.array()) is not None:
                known.append((output, array))
            elif is_read(output):
                return False
        for output, array in known:
            if is_read(output):
                self._replace(output, self._editor.constant(node, array), node)
        return True

    def _fold_scales(self, node: ir.Node) -> None:
        """Its scales decide its code, so they are no weights, whatever they were put together from."""
        for index, value in enumerate(node.inputs):
            if index == 0 or value is None or constant_of(value) is not None:
                continue
            if (array := self._analysis.info(value).array()) is not None:
                node.replace_input_with(index, self._editor.constant(node, array))

    def _replace(self, old: ir.Value, new: ir.Value, node: ir.Node) -> None:
        for user, index in old.uses():
            user.replace_input_with(index, new)
        if old.is_graph_output():
            if not _can_stand_in(new, node):
                new = self._editor.add(node, "Identity", [new])
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)


def _can_stand_in(value: ir.Value, node: ir.Node) -> bool:
    """Whether `value` can take the name and the place of an output of the node's graph."""
    return value.producer() is not None and value.graph is node.graph and not value.is_graph_output()


def _release(node: ir.Node) -> None:
    detach(node)
    if node.attributes:
        for inner in nested_nodes(node):
            detach(inner)


def _is_sorted(graph: ir.Graph) -> bool:
    waiting = set(graph)
    for node in graph:
        nested = bodies(node) if node.attributes else []
        for value in operands(node) if nested else node.inputs:
            if value is not None and value.producer() in waiting:
                return False
        if not all(map(_is_sorted, nested)):
            return False
        waiting.remove(node)
    return True
