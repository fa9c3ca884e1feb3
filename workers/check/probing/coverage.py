"""Finds the paths that a trial shows: those whose values reach a result that is compared.

That a path ran is not enough, since a later mask, slice or clamp may drop what it gave. So onnxruntime runs the
shard again with other values in that path's place, and the path is seen if a result then differs.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from workers.check.compare import Array
from workers.check.reading.paths import Choice, Path, body_name
from workers.check.reference.adapting import adapt
from workers.check.reference.editing import Nodes, replace_nodes, standard_opset

_MOST_TURNS = 10_000
"""For a loop that runs until a condition: with other values in it, that may never be met."""


class Coverage:
    def __init__(
        self, graph: bytes, paths: Sequence[Path], types: Mapping[str, ir.DataType], threads: int
    ) -> None:
        self._graph, self._types, self._threads = graph, dict(types), threads
        self._switches = {path.choice: f"path{number}" for number, path in enumerate(paths)}
        self.unseen = list(paths)
        self.left_to_probe: set[Path] = set()
        """Those of `unseen` for which further trials are not worth their time."""

    def observe(
        self,
        feeds: Mapping[str, Array],
        taken: Collection[Choice],
        differ: Callable[[Sequence[Array]], bool],
    ) -> list[Path]:
        """Returns the paths that are seen for the first time.

        `taken` has the main graph's choices, and `differ` says whether results would fail the trial's comparison.
        """

        def matter(paths: Sequence[Path]) -> bool:
            chosen = {self._switches[path.choice] for path in paths}
            for sign in (1, -1):
                switches = {
                    name: np.array(sign * (name in chosen), np.float32) for name in self._switches.values()
                }
                try:
                    if differ(self._disturbed.run({**feeds, **switches})):
                        return True
                except OnnxRuntimeError:
                    return True  # The values were read, as a size or an index.
            return False

        ran = [path for path in self.unseen if (*path.within, path.choice)[0] in taken]
        seen = [path for path in ran if path.is_constant and not path.within]
        doubtful = [path for path in ran if path not in seen and path not in self.left_to_probe]
        if doubtful and self._can_disturb and (len(doubtful) < 3 or matter(doubtful)):
            seen += [path for path in doubtful if matter([path])]
        self.unseen = [path for path in self.unseen if path not in seen]
        self.left_to_probe.update(path for path in doubtful if path.is_of_weights and path not in seen)
        return seen

    @functools.cached_property
    def _can_disturb(self) -> bool:
        try:
            return self._disturbed is not None
        except OnnxRuntimeError:
            return False

    @functools.cached_property
    def _disturbed(self) -> Reference:
        model = onnx.load_from_string(self._graph)
        replace_nodes(model.graph, functools.partial(self._with_switches, standard_opset(model)))
        adapt(model.graph, self._types)
        for name in self._switches.values():
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, []))
        return Reference(model.SerializeToString(), threads=self._threads)

    def _with_switches(self, opset: int, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        name = next(filter(None, node.output), "")
        before, after = Nodes(f"{name}.bounded"), Nodes(f"{name}.disturbed")
        sides = {side: self._switches[name, side] for side in (True, False) if (name, side) in self._switches}
        if node.op_type == "Loop":
            node.input[0] = _bounded(before, node.input[0])
        if node.op_type == "Where" and sides:
            value = node.output[0] = f"{name}.chosen"
            self._types[value] = self._types[name]
            for side, switch in sides.items():
                where = node.input[0] if side else after.op("Not", node.input[0])
                value = _replaced(after, value, self._types[name], switch, where, opset)
            after.op("Identity", value, into=name)
        else:
            for side, switch in sides.items():
                body = next(each.g for each in node.attribute if each.name == body_name(node.op_type, side))
                self._replace_results(body, switch, opset, skipped=int(node.op_type == "Loop"))
        return [*before, node, *after]

    def _replace_results(self, body: onnx.GraphProto, switch: str, opset: int, skipped: int) -> None:
        nodes = Nodes(f"{switch}.results")
        for result in body.output[skipped:]:
            if result.name in self._types:
                result.name = _replaced(nodes, result.name, self._types[result.name], switch, None, opset)
        body.node.extend(nodes)


def _replaced(
    nodes: Nodes, value: str, dtype: ir.DataType, switch: str, where: str | None, opset: int
) -> str:
    """Unless the switch is 0, floats become noise of its sign, and integers 0 or 1, as an index or a size may be."""
    is_on = nodes.op("Cast", switch, to=TensorProto.BOOL)
    carrier = TensorProto.INT64
    if dtype.is_floating_point():
        carrier = TensorProto.DOUBLE if dtype == ir.DataType.DOUBLE else TensorProto.FLOAT
    own = nodes.op("Cast", value, to=carrier)
    if dtype.is_floating_point():
        noise = nodes.op("Add", nodes.noise_like(own, opset, seed=0), nodes.scalar(TensorProto.FLOAT, 3.0))
        other = nodes.op("Cast", nodes.op("Mul", noise, switch), to=carrier)
    else:
        other = nodes.op("Cast", nodes.op("Not", nodes.op("Cast", own, to=TensorProto.BOOL)), to=carrier)
    mixed = nodes.op("Where", nodes.op("And", is_on, where) if where else is_on, other, own)
    return nodes.op("Cast", mixed, to=int(dtype))


def _bounded(nodes: Nodes, turns: str) -> str:
    """Exporters write a loop without a count as one with a huge count."""
    most = nodes.scalar(TensorProto.INT64, _MOST_TURNS)
    if not turns:
        return most
    is_huge = nodes.op("Greater", turns, nodes.scalar(TensorProto.INT64, 100 * _MOST_TURNS))
    return nodes.op("Where", is_huge, most, turns)
