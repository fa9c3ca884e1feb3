"""Compiles a whole model as one shard with kernels, for IREE's stock runtime."""

import subprocess
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnx_ir as ir

from farm.targets import resolve_target
from farm_runtime.engines.iree_module import LoneShard
from passes.folding import fold_shapes
from passes.runner import PassRunner
from passes.shards import encapsulate
from workers.inference import open_shard
from workers.iree_backend import recipes
from workers.iree_backend.importer import import_shard
from workers.iree_backend.kernels.placing import place_kernels, with_kernels
from workers.iree_backend.lowering import lower
from workers.iree_backend.tools import stock_compiler


@dataclass
class Compiled:
    module: bytes
    mlir: str
    left_to_iree: list[str]
    inputs: list[str]
    weights: list[np.ndarray]
    outputs: list[str]

    def run(self, feeds, expected):
        """`expected` gives the outputs' types, by name."""
        code = LoneShard("local-task", self.module, self.weights)
        results = code.run([feeds[name] for name in self.inputs], [expected[n].dtype for n in self.outputs])
        return dict(zip(self.outputs, results, strict=True))


def compiled(proto, cpu, target="host", flags=(), **choices):
    whole = ir.serde.deserialize_model(proto)
    shapes = fold_shapes(whole)
    (use,) = encapsulate(whole, shapes, [list(whole.graph)])
    model, _ = open_shard(use.shard)
    target = resolve_target(target)
    recipe = recipes.ladder(target, data_tiling=True, extra=())[0]
    with mock.patch("workers.iree_backend.kernels.placing.cpu_for", return_value=cpu):
        place_kernels(use.shard, model, recipe.model_copy(update=choices), target)
    left = sorted({node.op_type for node in model.graph if not node.domain})
    lowered = lower(use.shard, model, PassRunner(), recipe, target)
    mlir = with_kernels(import_shard(lowered, len(use.inputs)), lowered)
    command = [stock_compiler(), "-", *target.flags, *recipe.flags, *flags, "--mlir-disable-threading"]
    done = subprocess.run(
        [*command, "--mlir-print-op-on-diagnostic=false"], input=mlir.encode(), capture_output=True
    )
    assert not done.returncode, done.stderr.decode()[:1500]
    names = ([value.name for value in values] for values in (use.inputs, use.outputs))
    weights = [value.const_value.numpy() for value in use.parameters]
    return Compiled(done.stdout, mlir, left, next(names), weights, next(names))
