"""What a worker works out about its shard before compiling it: every shape, and the memory that it needs."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from passes.analyses import Allowances, Step, plan_memory
from passes.graph.edges import operands
from passes.runner import PassRunner
from passes.shapes import Expr, Facts, ShapeAnalysis, Unknown
from passes.shapes.least_sizes import learn_least_sizes
from passes.shapes.sizes import byte_size
from passes.shards import Shard
from workers.messages.results import Inferred, Spent


def open_shard(shard: Shard) -> tuple[ir.Model, ShapeAnalysis]:
    """The shard's graph, and an analysis that knows nothing but the facts at its inputs."""
    model = ir.serde.deserialize_model(onnx.load_from_string(shard.graph))
    return model, analyse_from_inputs(shard, model)


def analyse_from_inputs(shard: Shard, model: ir.Model) -> ShapeAnalysis:
    given = zip(model.graph.inputs, (*shard.inputs, *shard.parameters), strict=True)
    return analyse_from(model, {value: facts for value, facts in given if facts is not None})


def analyse_from(model: ir.Model, given: Mapping[ir.Value, Facts]) -> ShapeAnalysis:
    shapes = ShapeAnalysis(model, given)
    learn_least_sizes(list(model.graph), shapes)
    return shapes


def infer(
    shard: Shard, model: ir.Model, shapes: ShapeAnalysis, allowances: Allowances, runner: PassRunner
) -> Inferred:
    """Also puts the nodes in the order that needs the least memory."""
    graph = model.graph
    nodes = list(graph)
    with runner.running("infer_shard_shapes"):
        made = {
            _name(value): place for place, node in enumerate(nodes) for value in node.outputs if value.name
        }
        sizes = {_name(v): byte_size(v, shapes) for node in nodes for v in node.outputs if v.name}
    steps = [
        Step(tuple(map(_name, operands(node))), tuple(_name(value) for value in node.outputs if value.name))
        for node in nodes
    ]
    static = {name: size for name, size in sizes.items() if size is not None}
    memory = plan_memory(steps, static, list(map(_name, graph.outputs)), allowances, runner.timer.timed)
    with runner.running("order_nodes", model):
        graph.remove(nodes)
        graph.extend(nodes[place] for place in memory.order)
    is_static = len(static) == len(sizes)
    types = [shapes.dtype(value) for value in graph.outputs]
    return Inferred(
        output_types=tuple(None if isinstance(dtype, Unknown) else int(dtype) for dtype in types),
        output_shapes=tuple(_shape(shard, value, shapes) for value in graph.outputs),
        peak_bytes=memory.peak_bytes if is_static else None,
        arena_bytes=memory.arena_bytes if is_static else None,
        live_at_peak=tuple((made[name], static[name]) for name in memory.live_at_peak if name in static),
        spending=tuple(Spent(**vars(spending)) for spending in memory.spending),
    )


def _shape(shard: Shard, value: ir.Value, shapes: ShapeAnalysis) -> tuple[str | None, ...] | None:
    shape = shapes.shape(value)
    if isinstance(shape, Unknown):
        return None
    given = {
        symbol.name
        for facts in shard.inputs
        if facts is not None
        for text in (*facts.shape, *(facts.value or ()))
        for symbol in Expr.parse(text).symbols()
    }
    return tuple(str(dim) if all(symbol.name in given for symbol in dim.symbols()) else None for dim in shape)


def _name(value: ir.Value) -> str:
    return value.name or ""
