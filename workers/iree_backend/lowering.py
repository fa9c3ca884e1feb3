"""Brings a shard into the form that IREE's importer takes. The check compares with the shard as it was."""

import onnx
import onnx_ir as ir

from farm_runtime.bundle.target import Target
from passes.folding import fold_shapes
from passes.opsets.expansion import expand_functions
from passes.runner import PassRunner
from passes.shapes import annotate
from passes.shards import Shard
from workers.inference import analyse_from_inputs
from workers.iree_backend.formulas import write_formulas
from workers.iree_backend.guards.placing import ShardGuards
from workers.iree_backend.kernels.placing import place_kernels
from workers.iree_backend.rewrites import rewrite_for_iree, standardise
from workers.messages.requests import Recipe


def lower(
    shard: Shard, model: ir.Model, runner: PassRunner, recipe: Recipe, target: Target
) -> onnx.ModelProto:
    # A shard of onnxruntime's own ops names no standard opset, and their rewrites need one.
    model.opset_imports.setdefault("", 21)
    with runner.running("place_guards", model):
        guards = ShardGuards(model, analyse_from_inputs(shard, model))
    if recipe.expand:
        with runner.running("expand_functions", model):
            expand_functions(model, analyse_from_inputs(shard, model), list(model.graph))
            fold_shapes(model)
    if recipe.kernels:
        with runner.running("standardise", model):
            standardise(model, analyse_from_inputs(shard, model))
        with runner.running("place_kernels", model):
            place_kernels(shard, model, recipe, target)
    with runner.running("rewrite_for_iree", model):
        rewrite_for_iree(model, analyse_from_inputs(shard, model), has_doubles=target.is_cpu)
    with runner.running("annotate_shapes", model):
        guards.finish()
        shapes = analyse_from_inputs(shard, model)
        annotate(model, shapes)
    with runner.running("write_formulas"):
        write_formulas(model, shapes, target)
        return ir.serde.serialize_model(model)
