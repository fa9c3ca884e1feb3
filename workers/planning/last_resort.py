"""Plans a model as one fallback step. It runs no pass, so it takes whatever onnxruntime does."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from farm_runtime.bundle.nodes import bodies_of, tensors_of
from farm_runtime.bundle.program import Guards, Port, Program, ProgramValue
from farm_runtime.bundle.step import ProgramStep
from passes.graph.maps import set_maps_aside
from passes.graph.names import NamePool
from passes.symbolic.info import MAX_ELEMENTS
from workers.planning.loading.parsing import parse
from workers.planning.merging.wiring import input_port
from workers.planning.plan import Constant, PlacedNode, Plan, StepNotes
from workers.planning.preparing.pins import pin_inputs
from workers.planning.preparing.prepare import bind_inputs
from workers.planning.protocol.failures import PlanningError
from workers.planning.protocol.given import JobBrief, ModelOutline, PinValue

_RESERVED = re.compile(r"[px]\d+")
"""A bundle feeds a step's inputs as x0, x1, ..., and its parameters as p0, p1, ..."""


def plan_whole(
    outline: ModelOutline,
    job: JobBrief,
    dims: Mapping[str, int],
    pins: Mapping[str, PinValue],
    failure: PlanningError,
) -> Plan:
    """Raises `failure` if onnxruntime refuses the model too."""
    from farm_runtime.engines.reference import OnnxRuntimeError, Reference

    if job.padding:
        raise PlanningError(f"without padding, onnxruntime may still run the model: {failure}")
    model = parse(outline)
    graph = model.graph
    nodes = tuple(
        PlacedNode(name=node.name or next(filter(None, node.output), ""), op=node.op_type, why=str(failure))
        for node in graph.node
    )
    output_names = [value.name for value in graph.output]
    try:
        inputs = _bound_inputs(model, job, dims, pins)
    except ir.serde.SerdeError:
        raise failure from None
    constants = _lift_weights(model, {value.name or "" for value in inputs}, outline)
    defaults = {constant.name: number for number, constant in enumerate(constants)}
    parameters = [defaults[value.name] for value in graph.input[len(inputs) :]]
    _rename_inputs(graph, len(inputs))
    shard = model.SerializeToString()
    try:
        output_types = Reference(shard, threads=1).output_types
    except OnnxRuntimeError:
        raise failure from None
    outputs = tuple(
        Port(value=len(inputs) + n, name=name, type=kind, shape=tuple(shape) or None)
        for n, (name, (kind, shape)) in enumerate(zip(output_names, output_types, strict=True))
    )
    fed = tuple(input_port(value, n, defaults.get(value.name or "")) for n, value in enumerate(inputs))
    step = ProgramStep(
        shard=hashlib.sha256(shard).hexdigest(),
        piece=None,
        inputs=tuple(port.value for port in fed),
        parameters=tuple(parameters),
        outputs=tuple(port.value for port in outputs),
    )
    values = tuple(ProgramValue(name=port.name, dtype=_numpy_name(port.type)) for port in fed + outputs)
    return Plan(
        program=Program(
            values=values, inputs=fed, outputs=outputs, steps=(step,), guards=Guards(), is_whole=False
        ),
        notes=(StepNotes(nodes=nodes),),
        constants=tuple(constants),
        shards={step.shard: shard},
        may_be_cached=False,  # It holds small weights.
    )


def _bound_inputs(
    model: onnx.ModelProto, job: JobBrief, dims: Mapping[str, int], pins: Mapping[str, PinValue]
) -> list[ir.Value]:
    graph = model.graph
    if model.ir_version < 4:  # where initializers had to be inputs too, yet could not be fed
        held = {tensor.name for tensor in graph.initializer}
        fed = [value for value in graph.input if value.name not in held]
        graph.ClearField("input")
        graph.input.extend(fed)
        model.ir_version = 4
    bare = onnx.ModelProto(graph=onnx.GraphProto(input=graph.input))
    set_maps_aside(bare.graph)
    bound = ir.serde.deserialize_model(bare)
    bind_inputs(bound, job, dims)
    pin_inputs(bound, job, pins)
    for declared in graph.input:
        if declared.name in job.input_shapes:
            declared.type.tensor_type.ClearField("shape")
    return list(bound.graph.inputs)


def _lift_weights(model: onnx.ModelProto, fed: set[str], outline: ModelOutline) -> list[Constant]:
    """Takes out the inputs' defaults, and makes inputs of the main graph's large initializers.

    Every other tensor gets its data back, because onnxruntime may need its value to load the model.
    """
    graph, constants, kept = model.graph, [], []
    for tensor in graph.initializer:
        is_stored = tensor.data_location == tensor.EXTERNAL
        if tensor.name not in fed and not (is_stored and math.prod(tensor.dims) > MAX_ELEMENTS):
            kept.append(tensor)
            continue
        if tensor.name not in fed:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        constant = Constant(name=tensor.name, dtype=tensor.data_type, shape=tuple(tensor.dims))
        if is_stored:
            constants.append(constant.model_copy(update={"weight": _number(tensor)}))
        elif tensor.data_type == tensor.STRING:
            constants.append(constant.model_copy(update={"data": tensor.SerializeToString()}))
        else:
            constants.append(
                constant.model_copy(update={"data": ir.serde.deserialize_tensor(tensor).tobytes()})
            )
    graph.ClearField("initializer")
    graph.initializer.extend(kept)
    for tensor in tensors_of(model):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = outline.content(_number(tensor), is_weight=True)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return constants


def _number(placeholder: onnx.TensorProto) -> int:
    return next(int(entry.value) for entry in placeholder.external_data if entry.key == "location")


def _rename_inputs(graph: onnx.GraphProto, fed: int) -> None:
    renamed = {value.name: f"x{n}" if n < fed else f"p{n - fed}" for n, value in enumerate(graph.input)}
    _rename(graph, renamed, NamePool(name for each in _graphs(graph) for name in _defined(each)))


def _rename(graph: onnx.GraphProto, renamed: Mapping[str, str], pool: NamePool) -> None:
    """Also moves the graph's own names out of the way of the reserved ones."""
    in_the_way = [name for name in _defined(graph) if _RESERVED.fullmatch(name) and name not in renamed]
    renamed = {**renamed, **{name: pool.take(f"{name}_") for name in in_the_way}}
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)
    for tensor in graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for body in bodies_of(node):
            own = set(_defined(body))
            _rename(body, {old: new for old, new in renamed.items() if old not in own}, pool)


def _defined(graph: onnx.GraphProto) -> list[str]:
    given = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    return given + [name for node in graph.node for name in node.output]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in bodies_of(node):
            yield from _graphs(body)


def _numpy_name(kind: str) -> str:
    match = re.fullmatch(r"tensor\((\w+)\)", kind)
    return ir.DataType[match[1].upper()].numpy().name if match else ""
