"""Binds one variant's graph, and makes it ready to be cut."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from farm_runtime.bundle.padding import Padding
from farm_runtime.errors import UsageError, did_you_mean
from passes.folding import fold_shapes
from passes.folding.copies import copy_for_readers
from passes.folding.picked import compute_only_picked
from passes.graph.edges import GraphError
from passes.needs.agreements import equalities
from passes.opsets.widening import widen_float16
from passes.runner import PassRunner
from passes.shapes import Expr, ShapeAnalysis, ShapeError, bind_dims
from passes.shapes.binding import bindable
from passes.shapes.branch_inputs import BranchInputs, free_branch_inputs
from passes.shards import Use, encapsulate
from passes.symbolic.bounds import LARGEST_DIM
from workers.planning.loading.constants import Reads
from workers.planning.loading.load import Loading, load_graph
from workers.planning.preparing.padding import once_bound, zero_padding
from workers.planning.preparing.pins import pin_inputs
from workers.planning.protocol.failures import InvalidModelError
from workers.planning.protocol.given import JobBrief, ModelOutline

_MOST_ELEMENTS = 2**40


@dataclass
class VariantGraph:
    model: ir.Model
    shapes: ShapeAnalysis
    reads: Reads
    branch_inputs: BranchInputs = field(default_factory=BranchInputs)
    padding: Padding | None = None
    to_enter: dict[ir.Node, str] = field(default_factory=dict)
    """Controls that could not be compiled whole, each with the reason."""

    @cached_property
    def dynamic_inputs(self) -> frozenset[ir.Value]:
        inputs = self.model.graph.inputs
        return frozenset(value for value in inputs if value.shape is None or not value.shape.is_static())

    def equalities(self, nodes: Sequence[ir.Node]) -> dict[str, Expr]:
        """What the compiled code of a cluster takes for granted, and the bundle guards."""
        return equalities(nodes if self.dynamic_inputs else (), self.shapes, self.dynamic_inputs)

    def encapsulate(self, clusters: Sequence[Sequence[ir.Node]]) -> list[Use]:
        return encapsulate(self.model, self.shapes, clusters, self.equalities)


def prepare(
    loading: Loading, job: JobBrief, dims: Mapping[str, int], pins: Mapping[str, float]
) -> VariantGraph:
    outline, model, constants, runner = loading.outline, loading.model, loading.constants, loading.runner
    padding = None
    if job.padding:
        with runner.running("zero_padding", model):
            _reshape_inputs(model.graph, job)
            padding = zero_padding(model, job)
    with runner.running("bind_dims", model):
        bind_inputs(model, job, dims)
        padding = padding and once_bound(padding, model.graph)
        if pins:
            pin_inputs(model, job, pins)
            constants.reveal(model)  # What a pinned value is compared with now decides a branch.
        branch_inputs = free_branch_inputs(model.graph)
    with runner.running("fold_shapes", model):
        try:
            _copy_constant_outputs(model.graph)
            shapes = fold_shapes(model)
            if widen_float16(model, shapes):  # Before the cuts, so that none of them rounds a value.
                shapes = fold_shapes(model, shapes)
            if compute_only_picked(model, shapes):
                shapes = fold_shapes(model, shapes)
            if copy_for_readers(model):
                shapes = fold_shapes(model, shapes)
            return VariantGraph(model, shapes, constants.reads, branch_inputs, padding)
        except GraphError as error:
            raise InvalidModelError(f"{outline.name}: not a valid model: {error}") from None
        except ShapeError as error:
            bound = ", ".join(f"{name}={size}" for name, size in (*dims.items(), *pins.items()))
            message = f"{_at(job.where())}{outline.name}{bound and f' with {bound}'}: {error}"
            is_binding_at_fault = bool(dims or pins or job.input_shapes) and _fits_unbound(outline)
            raise (UsageError if is_binding_at_fault else InvalidModelError)(message) from None


def _fits_unbound(outline: ModelOutline) -> bool:
    try:
        fold_shapes(load_graph(outline, PassRunner())[0])
    except ShapeError:
        return False
    return True


def bind_inputs(model: ir.Model, job: JobBrief, dims: Mapping[str, int]) -> None:
    _reshape_inputs(model.graph, job)
    require_dims(model.graph, dims, job)
    declared = [list(value.shape or ()) for value in model.graph.inputs]
    bind_dims(model, dims)
    for value, before in zip(model.graph.inputs, declared, strict=True):
        _require_possible(value, before, job)


def _require_possible(value: ir.Value, declared: Sequence[int | ir.SymbolicDim], job: JobBrief) -> None:
    """Refuses sizes from the user that no machine could hold, before anything is sized by them."""
    sizes = [
        (dim, size) for dim, size in zip(declared, value.shape or (), strict=True) if isinstance(size, int)
    ]
    chosen = {str(dim): size for dim, size in sizes if not isinstance(dim, int)}
    if value.name in job.input_shapes:
        chosen |= {f"dim {axis}": size for axis, size in enumerate(declared) if isinstance(size, int)}
    if not chosen:
        return
    name = max(chosen, key=chosen.__getitem__)
    where = (
        f'{_at(job.where(name))}job "{job.name}": {name}={chosen[name]} is too large for input "{value.name}"'
    )
    if chosen[name] > LARGEST_DIM:
        raise UsageError(f"{where}: a dim can be at most {LARGEST_DIM:,}")
    if math.prod(size for _, size in sizes) > _MOST_ELEMENTS:
        raise UsageError(f"{where}: a tensor can have at most {_MOST_ELEMENTS:,} elements")


def dim_names(graph: ir.Graph) -> list[str]:
    shapes = [value.shape or () for value in graph.inputs]
    names = (dim.value for shape in shapes for dim in shape if isinstance(dim, ir.SymbolicDim))
    return list(dict.fromkeys(name for name in names if name and name != "?"))


def require_dims(graph: ir.Graph, dims: Mapping[str, int], job: JobBrief) -> None:
    names = dim_names(graph)
    known = bindable(names)
    advice = {value.name: "; that is an input, whose value a variant can pin" for value in graph.inputs}
    problems = [
        f'{_at(job.where(name))}job "{job.name}" has no dim "{name}"'
        + (advice.get(name) or did_you_mean(name, names))
        for name in dims
        if name not in known
    ]
    if problems:
        raise UsageError("\n".join(problems))


def _reshape_inputs(graph: ir.Graph, job: JobBrief) -> None:
    inputs = {value.name or "": value for value in graph.inputs}
    for name, dims in job.input_shapes.items():
        where = f'{_at(job.where(name))}job "{job.name}"'
        if name not in inputs:
            raise UsageError(f'{where} has no input "{name}"{did_you_mean(name, inputs)}')
        if (declared := inputs[name].shape) is not None and len(declared) != len(dims):
            raise UsageError(f'{where}: input "{name}" has {len(declared)} dims, not {len(dims)}')
        inputs[name].shape = ir.Shape(dims)


def _copy_constant_outputs(graph: ir.Graph) -> None:
    """Every output that is no input then has a node, and so a cluster, that makes it."""
    for value in dict.fromkeys(graph.outputs):
        if value.is_initializer() and not value.is_graph_input():
            name = value.name
            value.name = f"{name}.constant"
            copy = ir.node("Identity", [value], outputs=[ir.Value(name=name)])
            graph.append(copy)
            for place, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[place] = copy.outputs[0]


def _at(place: str) -> str:
    return f"{place}: " if place else ""
