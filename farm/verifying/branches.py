"""Makes a model tell which of its If branches, and its Loop and Scan bodies, a run took."""

import onnx
from onnx import TensorProto, helper

from workers.check.reference.editing import Nodes, all_nodes, standard_opset

TAKEN = "farm.branches_taken"
"""The further output: for each branch, a number that is above 0 if it ran."""

_BODIES = {
    "If": {"then_branch": "the then branch", "else_branch": "the else branch"},
    "Loop": {"body": "the body"},
    "Scan": {"body": "the body"},
}
_AXES_AS_INPUT = 18
_UNBATCHED_SCAN = 9


def has_branches(model: onnx.ModelProto) -> bool:
    graphs = [model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)]
    return any(node.op_type in _BODIES for graph in graphs for node in all_nodes(graph))


def watch_branches(model: onnx.ModelProto) -> list[str]:
    """In place. Returns what each element of the output `TAKEN` stands for; with none, there is no such output."""
    watcher = _Watcher(model)
    if watcher.count:
        watcher.add_output(model.graph, None, TAKEN)
    return watcher.names


class _Watcher:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._opset = standard_opset(model)
        self.count = self._count(model.graph)
        self.names: list[str] = []

    def add_output(self, graph: onnx.GraphProto, own: int | None, name: str) -> None:
        """It marks the graph's `own` place, and those that the bodies in it mark."""
        nodes = Nodes(name)
        marks = [float(place == own) for place in range(self.count)]
        parts = [nodes.op("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [self.count], marks))]
        for node in graph.node:
            if bodies := self._bodies(node):
                label = node.name or next(filter(None, node.output), "")
                marked = f"{TAKEN}.node{len(self.names)}"
                for what, body in bodies:
                    self.names.append(f'{what} of {node.op_type} "{label}"')
                    self.add_output(body, len(self.names) - 1, f"{TAKEN}.body{len(self.names)}")
                unnamed = len(bodies[0][1].output) - (node.op_type == "Loop") - 1 - len(node.output)
                node.output.extend([*[""] * unnamed, marked])
                parts.append(
                    marked if node.op_type == "If" else self._over_turns(node, marked, parts[0], nodes)
                )
        nodes.op("Max", *parts, into=name)
        graph.node.extend(nodes)
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [self.count]))

    def _over_turns(self, node: onnx.NodeProto, stacked: str, row: str, nodes: Nodes) -> str:
        """With `row` on top, since there may have been no turn."""
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        rows = nodes.op("Concat", nodes.op("Flatten", row, axis=0), stacked, axis=0)
        if self._opset < _AXES_AS_INPUT:
            return nodes.op("ReduceMax", rows, axes=[0], keepdims=0)
        axes = nodes.op("Constant", value=helper.make_tensor("", TensorProto.INT64, [1], [0]))
        return nodes.op("ReduceMax", rows, axes, keepdims=0)

    def _bodies(self, node: onnx.NodeProto) -> list[tuple[str, onnx.GraphProto]]:
        if node.domain not in ("", "ai.onnx") or (node.op_type == "Scan" and self._opset < _UNBATCHED_SCAN):
            return []
        held = {attribute.name: attribute.g for attribute in node.attribute}
        return [(what, held[name]) for name, what in _BODIES.get(node.op_type, {}).items()]

    def _count(self, graph: onnx.GraphProto) -> int:
        return sum(1 + self._count(body) for node in graph.node for _, body in self._bodies(node))
