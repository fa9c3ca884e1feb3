"""Tests a job's samples against the inputs that its model declares, before anything is compiled."""

from collections.abc import Mapping

import onnx
from google.protobuf.message import DecodeError

from farm.manifest import Job
from farm.model.skeleton import Skeleton
from farm.verifying.arrays import naming, read_samples
from farm_runtime.bundle.program import Port, Program, ProgramValue
from farm_runtime.bundle.protos import DTYPES, STRING
from farm_runtime.errors import InputError
from farm_runtime.serving.feeds import why_unfit
from passes.opsets.randomness import SEED


def require_fitting_samples(job: Job, skeleton: Skeleton) -> None:
    """What only a plan can tell, such as which sizes must agree, is found when the samples are run."""
    try:
        graph = onnx.ModelProto.FromString(skeleton.graph).graph
    except DecodeError as error:
        raise skeleton.damaged(str(error)) from None
    programs = [_declared(graph, job, dims) for dims in job.bindings]
    for number, feeds in enumerate(read_samples(programs[0], job.inputs)):
        if all(misfits := [why_unfit(program, feeds) for program in programs]):
            with naming(job.inputs, number):
                raise InputError(f"{'no variant fits; in the first, ' * (len(programs) > 1)}{misfits[0]}")


def _declared(graph: onnx.GraphProto, job: Job, dims: Mapping[str, int]) -> Program:
    """A program with only its inputs. Dims that are not bound take any size."""
    defaults = {each.name for each in (*graph.initializer, *(it.values for it in graph.sparse_initializer))}
    seed = onnx.helper.make_tensor_value_info(SEED, onnx.TensorProto.INT64, None)
    ports, values = [], []
    for number, given in enumerate([*graph.input, seed]):
        tensor = given.type.tensor_type
        dtype = "object" if tensor.elem_type == STRING else DTYPES.get(tensor.elem_type, "")
        element = onnx.TensorProto.DataType.Name(tensor.elem_type).lower() if dtype else ""
        stated = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim]
        shape = job.input_shapes.get(given.name, stated if tensor.HasField("shape") else None)
        sizes = (dims.get(dim) if isinstance(dim, str) else dim if dim >= 0 else None for dim in shape or ())
        values.append(ProgramValue(name=given.name, dtype=dtype))
        ports.append(
            Port(
                value=number,
                name=given.name,
                type=f"tensor({element})"
                if dtype
                else str(given.type.WhichOneof("value")).removesuffix("_type"),
                shape=None if shape is None else tuple(sizes),
                default=0 if given is seed or given.name in defaults else None,
            )
        )
    return Program.model_construct(inputs=tuple(ports), values=tuple(values))
