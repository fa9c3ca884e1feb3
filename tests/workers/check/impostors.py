"""onnxruntime plays the compiler, and an edit to the graph plays its fault."""

import multiprocessing

import onnx
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from passes.folding import fold_shapes
from passes.shards import encapsulate
from tests.harness.building import parse
from workers.check.checker import Checker
from workers.check.reference.adapting import adapt
from workers.check.reference.editing import Nodes, replace_nodes
from workers.check.reference.oracle import element_types
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.messages.requests import Limits


class Impostor:
    def __init__(self, model, weights):
        self._names = [value.name for value in model.graph.input]
        self._reference, self._weights = Reference(model.SerializeToString(), threads=1), weights

    def run(self, inputs, _types):
        try:
            return self._reference.run(dict(zip(self._names, (*inputs, *self._weights), strict=True)))
        except OnnxRuntimeError as error:
            raise RuntimeError(f"INVALID_ARGUMENT; {error}") from None


def shard_of(model):
    """`model` is a proto, or a graph's text."""
    proto = parse(model, com_microsoft=1) if isinstance(model, str) else model
    parsed = ir.serde.deserialize_model(proto)
    return encapsulate(parsed, fold_shapes(parsed), [list(parsed.graph)])[0].shard


class Compiler:
    """`fault(node, nodes)` may change a node, and add to `nodes` what comes before it. It gets those of type `op`.

    If it returns something true, `nodes` take the node's place.
    """

    def __init__(self, op=None, fault=None, *, only=None, exact=True):
        self._op, self._fault, self._only, self._exact = op, fault, only, exact
        self.probes = 0
        self._runs = multiprocessing.RawValue("i")

    @property
    def runs(self):
        return self._runs.value

    def verdict(self, model):
        shard = shard_of(model)
        checker = Checker(shard, *open_shard(shard), self.build(shard), 1, self.build_probe)
        return checker.verdict(Sandbox(Limits()))

    def build_probe(self, shard):
        self.probes += 1
        return self.build(shard)

    def build(self, shard):
        model, found, runs = onnx.load_from_string(shard.graph), [], self._runs

        def miscompile(node):
            nodes = Nodes(f"{node.output[0]}.fault")
            found.extend([node] * (node.op_type == self._op))
            is_hit = node.op_type == self._op and self._only in (None, len(found) - 1)
            return nodes if is_hit and self._fault(node, nodes) else [*nodes, node]

        class Counted(Impostor):
            def run(self, inputs, types):
                runs.value += 1
                return super().run(inputs, types)

        replace_nodes(model.graph, miscompile)
        if self._exact:
            adapt(model.graph, element_types(*open_shard(shard)))
        return lambda weights: Counted(model, weights)


def becomes(op_type):
    def fault(node, _):
        node.op_type = op_type

    return fault


def outcome(verdict):
    if verdict.failure:
        return verdict.failure.kind
    return "unchecked" if verdict.unchecked else "partly checked" if verdict.unseen else "passed"
