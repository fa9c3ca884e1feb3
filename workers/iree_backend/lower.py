"""A shard's way from ONNX to MLIR. The check compares the result with the shard as it was.

Each stage asks the entries in `ops` for one kind of way, and leaves the other nodes to the stages after it.
"""

from dataclasses import dataclass
from functools import partial

import onnx
import onnx_ir as ir

from farm_runtime.bundle.target import Target
from passes.folding import fold_shapes
from passes.ops import Trait, opaque, record_of
from passes.opsets.expansion import expand_functions
from passes.runner import PassRunner
from passes.shapes import annotate
from passes.shards import Shard
from workers.inference import analyse_from_inputs
from workers.iree_backend.guards.placing import GUARD, ShardGuards
from workers.iree_backend.stages.generating import generate
from workers.iree_backend.stages.importing import import_shard
from workers.iree_backend.stages.narrowing import with_narrowed_weights
from workers.iree_backend.stages.placing_kernels import PlacedKernels, place_kernels
from workers.iree_backend.stages.rewriting import rewrite
from workers.iree_backend.ways.generated import NodeCode
from workers.iree_backend.ways.rewrites import Composite
from workers.messages.requests import Recipe
from workers.messages.results import Complaint

_HANDING_OVER = frozenset({"Constant", "Identity", "Transpose"})


@dataclass(frozen=True)
class Lowered:
    model: onnx.ModelProto
    """What is left to IREE, and a marker for each of `codes`. Its inputs past the first `inputs` are weights."""
    inputs: int
    codes: tuple[NodeCode, ...]
    kernels: PlacedKernels
    complaints: tuple[Complaint, ...]
    """One for each test that the guards' report, the last result, can tell of. With none there is no report."""
    is_all_kernels: bool
    """Whether the farm's kernels compute all of it, and IREE only hands their results over."""

    def to_mlir(self) -> str:
        """This runs IREE's own code, so a worker calls it in a child process."""
        return import_shard(self.model, self.inputs, self.codes, self.kernels.executable)


def lower(shard: Shard, model: ir.Model, runner: PassRunner, recipe: Recipe, target: Target) -> Lowered:
    """Changes `model`, which is the shard's graph. Raises NotImplementedError if the recipe cannot take it."""
    analysis, kernels = partial(analyse_from_inputs, shard, model), PlacedKernels()
    # A shard of onnxruntime's own ops names no standard opset, and their rewrites need one.
    model.opset_imports.setdefault("", 21)
    with runner.running("place_guards", model):
        guards = ShardGuards(model, analysis())
    if recipe.expand:
        with runner.running("expand_functions", model):
            expand_functions(model, analysis(), list(model.graph))
            fold_shapes(model)
    if recipe.kernels:
        projecting = {node.name or "" for node in model.graph if record_of(node).has(Trait.PROJECTS)}
        with runner.running("standardise", model):
            rewrite(model, analysis(), Composite)
        with runner.running("place_kernels", model):
            kernels = place_kernels(shard, model, recipe, target, projecting)
            shard = with_narrowed_weights(shard, model.graph, kernels.narrowing)
            analysis = partial(analyse_from_inputs, shard, model)
    with runner.running("rewrite_for_iree", model):
        rewrite(model, analysis(), has_doubles=target.is_cpu)
    with runner.running("annotate_shapes", model):
        complaints = guards.finish()
        for place, witness in enumerate(kernels.witnesses, len(shard.outputs)):
            model.graph.outputs.insert(place, witness)
        annotate(model, shapes := analysis())
    with runner.running("write_formulas"):
        working = {node.op_type for node in model.graph if node.name != GUARD} - _HANDING_OVER
        codes = generate(model, shapes, target)
        graph = ir.serde.serialize_model(model)
    return Lowered(graph, len(shard.inputs), codes, kernels, complaints, working == {opaque.OP})
