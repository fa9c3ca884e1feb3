"""Makes a probe: a copy of a shard in which paths that no input takes can be forced, and compared directly."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from passes.shapes import Facts
from passes.shards import Shard
from workers.check.compare import Array
from workers.check.reading.paths import Choice, Path
from workers.check.reference.editing import Nodes, only_for, replace_nodes

_FORCED_TURNS = 2


class Probe:
    """Its results are those of the nodes that hold the paths, so nothing after them can hide a fault.

    It has one more input for each choice that may have to be forced.
    """

    def __init__(
        self, shard: Shard, model: ir.Model, types: Mapping[str, ir.DataType], paths: Sequence[Path]
    ) -> None:
        choices = dict.fromkeys(choice for path in paths for choice in (*path.within, path.choice))
        self._switches = {choice: f"force{number}" for number, choice in enumerate(choices)}
        nodes, places = list(model.graph), sorted({path.place for path in paths})
        results = [value for place in places for value in nodes[place].outputs if value.name]
        proto = onnx.load_from_string(shard.graph)
        graph = proto.graph
        del graph.output[:]
        for name in (value.name or "" for value in results):
            graph.output.append(helper.make_tensor_value_info(name, types[name], None))
        only_for(graph)
        replace_nodes(graph, self._forced)
        for switch in reversed(self._switches.values()):
            graph.input.insert(len(shard.inputs), helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
        serialised = proto.SerializeToString()
        self.shard = dataclasses.replace(
            shard,
            graph=serialised,
            inputs=(*shard.inputs, *[Facts(TensorProto.BOOL, (), None)] * len(choices)),
            outputs=(None,) * len(results),
            nodes=len(graph.node) + 1,
            digest=hashlib.sha256(serialised).hexdigest(),
        )

    def settings(self, path: Path) -> list[dict[str, Array]]:
        """Inputs that take `path`. The second leaves the bodies around it alone, in case they cannot be forced."""
        forced = dict.fromkeys([(*path.within, path.choice), (path.choice,)])
        return [
            {name: np.array(choice in each) for choice, name in self._switches.items()} for each in forced
        ]

    def _forced(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        name = next(filter(None, node.output), "")
        nodes = Nodes(f"{name}.forced")
        for choice in ((name, True), (name, False)):
            if choice in self._switches and node.op_type != "Scan":
                self._force(node, choice, nodes)
        return [*nodes, node]

    def _force(self, node: onnx.NodeProto, choice: Choice, nodes: Nodes) -> None:
        switch, (_, side) = self._switches[choice], choice
        if node.op_type == "Loop":
            turns = node.input[0] or nodes.scalar(TensorProto.INT64, np.iinfo(np.int32).max)
            node.input[0] = nodes.op("Where", switch, nodes.scalar(TensorProto.INT64, _FORCED_TURNS), turns)
            node.input[1] = node.input[1] and nodes.op("Or", node.input[1], switch)
        elif side:
            node.input[0] = nodes.op("Or", node.input[0], switch)
        else:
            node.input[0] = nodes.op("And", node.input[0], nodes.op("Not", switch))
