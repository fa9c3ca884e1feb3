"""Small edits to the copies of a graph that the check runs."""

from collections.abc import Callable, Iterator, Sequence

import onnx
from onnx import TensorProto, helper

_WITHOUT_RANDOM_OPS = 22
"""onnxruntime has no RandomUniformLike from this opset on."""


def standard_opset(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [body for held in node.attribute for body in ([held.g] if held.HasField("g") else held.graphs)]


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def replace_nodes(
    graph: onnx.GraphProto, change: Callable[[onnx.NodeProto], Sequence[onnx.NodeProto]]
) -> None:
    """In place, bodies first. `change` gives the nodes that stand for a node, which may be among them."""
    nodes: list[onnx.NodeProto] = []
    originals = list(graph.node)
    for node in originals:
        for body in bodies(node):
            replace_nodes(body, change)
        nodes += change(node)
    if list(map(id, nodes)) != list(map(id, originals)):
        graph.MergeFrom(onnx.GraphProto(node=nodes))
        del graph.node[: len(originals)]


def only_for(graph: onnx.GraphProto) -> None:
    """Drops the nodes that no result depends on, which onnxruntime would run."""
    needed = {end.name for end in graph.output}
    for place, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(filter(None, node.output)):
            del graph.node[place]
        else:
            needed.update(_read_by(node))


def _read_by(node: onnx.NodeProto) -> set[str]:
    """With what its bodies capture."""
    names = set(node.input)
    for body in bodies(node):
        read = {end.name for end in body.output}.union(*map(_read_by, body.node))
        names |= read - {name for inner in body.node for name in inner.output}
    return names


class Nodes(list[onnx.NodeProto]):
    """Builds a few nodes. The names of their results start with `stem`."""

    def __init__(self, stem: str) -> None:
        super().__init__()
        self._stem = stem

    def op(self, op_type: str, *operands: str, into: str | None = None, **attributes: object) -> str:
        result = into or f"{self._stem}.{len(self)}"
        self.append(helper.make_node(op_type, operands, [result], **attributes))  # type: ignore[arg-type]
        return result

    def scalar(self, element_type: int, number: float) -> str:
        return self.op("Constant", value=helper.make_tensor("", element_type, [], [number]))

    def integers(self, *numbers: int) -> str:
        return self.op("Constant", value=helper.make_tensor("", TensorProto.INT64, [len(numbers)], numbers))

    def along(self, reduction: str, source: str, axis: int, opset: int) -> str:
        """The axis stays, as a dim of 1."""
        if opset >= (13 if reduction == "ReduceSum" else 18):
            return self.op(reduction, source, self.integers(axis))
        return self.op(reduction, source, axes=[axis])

    def noise_like(self, source: str, opset: int, seed: int) -> str:
        """Floats spread evenly between -1 and 1, and others in each run."""
        if opset < _WITHOUT_RANDOM_OPS:
            return self.op(
                "RandomUniformLike", source, dtype=TensorProto.FLOAT, low=-1.0, high=1.0, seed=float(seed)
            )
        # Each Dropout tosses a coin for one binary digit: it gives 0, or twice its operand.
        shape, half = self.op("Shape", source), self.scalar(TensorProto.FLOAT, 0.5)
        digits = [self.scalar(TensorProto.FLOAT, -7 / 8)]
        for place in (1, 2, 3):
            full = self.op("Expand", self.scalar(TensorProto.FLOAT, 0.5**place), shape)
            digits.append(
                self.op("Dropout", full, half, self.scalar(TensorProto.BOOL, 1), seed=4 * seed + place)
            )
        return self.op("Sum", *digits)
