"""Computes, once and at build time, the fallback nodes that read only constants."""

from collections.abc import Collection

import onnx_ir as ir

from passes.folding import fold_shapes
from passes.folding.evaluation import foldable, replace_with_constants
from passes.runner import PassRunner
from passes.shards import encapsulate
from workers.planning.preparing.prepare import VariantGraph


def fold_constants(prepared: VariantGraph, outside: Collection[ir.Node], runner: PassRunner) -> bool:
    """Returns whether the graph changed."""
    if not outside:
        return False
    with runner.running("fold_constants", prepared.model):
        return _fold(prepared, outside)


def _fold(prepared: VariantGraph, outside: Collection[ir.Node]) -> bool:
    model = prepared.model
    nodes = foldable(model.graph, prepared.shapes, outside)
    if not nodes:
        return False
    from farm_runtime.engines.reference import OnnxRuntimeError, Reference

    (use,) = encapsulate(model, prepared.shapes, [nodes])
    feeds = {
        f"p{i}": value.const_value.numpy() for i, value in enumerate(use.parameters) if value.const_value
    }
    try:
        results = Reference(use.shard.graph).run(feeds)
    except OnnxRuntimeError:
        return False  # They stay fallback nodes, and the build reports that onnxruntime refuses them.
    wanted = set(outside)
    tensors = {
        value: ir.tensor(array)
        for value, array in zip(use.outputs, results, strict=True)
        if value.producer() in wanted and hasattr(array, "dtype") and array.dtype != object
    }
    if tensors:
        replace_with_constants(model.graph, tensors)
        prepared.shapes = fold_shapes(model, prepared.shapes)
    return bool(tensors)
