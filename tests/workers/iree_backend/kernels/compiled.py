"""Compiles a whole model as one shard with kernels, and runs it under IREE's own `iree-run-module`."""

import re
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir

from farm.targets import resolve_target
from farm_runtime.engines.device import DeviceTensor, open_device
from farm_runtime.engines.iree_module import LoneShard
from farm_runtime.engines.reference import Reference
from passes.folding import fold_shapes
from passes.opsets.widening import widen_float16
from passes.runner import PassRunner
from passes.shards import Use, encapsulate
from tests.harness.stock import RUN_MODULE
from workers.check.reference.adapting import clear_unused_rows
from workers.check.reference.exact_products import make_products_exact
from workers.check.reference.following import narrowed
from workers.inference import open_shard
from workers.iree_backend.compile import recipes
from workers.iree_backend.compile.reproducer import run_files
from workers.iree_backend.kernels import cpus
from workers.iree_backend.lower import Lowered, lower
from workers.iree_backend.mlir.tools import stock_compiler
from workers.iree_backend.stages.placing_kernels import place_kernels


@dataclass
class WholeShard:
    use: Use
    lowered: Lowered
    flags: tuple[str, ...]
    left_to_iree: set[str]

    @property
    def mlir(self):
        return self.lowered.to_mlir()

    @property
    def families(self):
        """Of the kernels that a call dispatches, in order."""
        main = self.mlir.partition("func.func @main")[2]
        return re.findall(r"flow\.dispatch @kernels::@([a-z]+)_", main)

    @cached_property
    def module(self):
        command = [stock_compiler(), "-", *self.flags, "--mlir-print-op-on-diagnostic=false"]
        done = subprocess.run(command, input=self.mlir.encode(), capture_output=True)
        assert not done.returncode, done.stderr.decode()[:1500]
        return done.stdout

    def run(self, folder: Path, feeds, tool=RUN_MODULE):
        """By name. IREE's integers have no sign, so the caller views each result as its own type.

        The witnesses of int8 code follow, by their numbers.
        """
        use, narrowing = self.use, self.lowered.kernels.narrowing
        weights = narrowed([value.const_value.numpy() for value in use.parameters], narrowing)
        names = [*(value.name for value in use.outputs), *range(len(narrowing.witnesses))]
        files = run_files([feeds[value.name] for value in use.inputs], weights, [])
        for name, content in {**files, "shard.vmfb": self.module}.items():
            (folder / name).write_bytes(content)
        outputs = [f"--output=@out{number}.npy" for number in range(len(self.lowered.model.graph.output))]
        command = [*tool, "--device=local-task", "--flagfile=run.flags", *outputs]
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
        assert not ran.returncode, ran.stderr
        return {name: np.load(folder / f"out{number}.npy") for number, name in enumerate(names)}

    def call(self, feeds, types):
        """In this process, which spares large tensors the way through files. `types` are the results', by name."""
        use = self.use
        shard = LoneShard("local-task", self.module, [value.const_value.numpy() for value in use.parameters])
        views, device = shard.call([feeds[value.name] for value in use.inputs]), open_device("local-task", 1)
        results = zip(use.outputs, views, strict=False)  # The guards' report may follow them.
        return {value.name: DeviceTensor(device, view, types[value.name]).copy() for value, view in results}


def lowered(proto, target="host", cpu=None, **settings):
    """`cpu` stands in for the target's row of the table. `settings` change the recipe."""
    whole = ir.serde.deserialize_model(proto)
    shapes = fold_shapes(whole)
    shapes = fold_shapes(whole) if widen_float16(whole, shapes) else shapes
    (use,) = encapsulate(whole, shapes, [list(whole.graph)])
    target = resolve_target(target)
    recipe = recipes.ladder(target, ["MatMul"], data_tiling=True, extra=())[0].model_copy(update=settings)
    cpu = cpu or cpus.cpu_for(target.architecture, target.features)
    left = set()

    def noting(shard, model, *settings):
        placed = place_kernels(shard, model, *settings)
        left.update(node.op_type for node in model.graph if not node.domain)
        return placed

    with (
        mock.patch("workers.iree_backend.stages.placing_kernels.cpu_for", return_value=cpu),
        mock.patch("workers.iree_backend.lower.place_kernels", noting),
    ):
        result = lower(use.shard, open_shard(use.shard)[0], PassRunner(), recipe, target)
    return WholeShard(use, result, (*target.flags, *recipe.flags), left)


def expected_of(proto, feeds):
    """onnxruntime's answers, unoptimised and with exact products of bytes."""
    proto = onnx.shape_inference.infer_shapes(proto)
    graph = proto.graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    make_products_exact(graph, types | {tensor.name: tensor.data_type for tensor in graph.initializer})
    clear_unused_rows(graph)
    reference = Reference(proto.SerializeToString(), threads=1)
    return dict(zip(reference.output_names, reference.run(feeds), strict=True))
