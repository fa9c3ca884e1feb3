"""Compiles many cases as one shard, as a build would, and runs the code in another process."""

import copy
import hashlib
import multiprocessing
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import onnx
import onnx_ir as ir

from farm.targets.resolve import resolve_target
from passes.folding import fold_shapes
from passes.opsets.upgrade import upgrade_opset
from passes.opsets.widening import widen_float16
from passes.runner import PassRunner
from passes.shapes import ShapeAnalysis
from passes.shards import encapsulate
from tests.sweep.running import run_module
from workers.inference import open_shard
from workers.iree_backend.compile import gpu_kernels, subnormals
from workers.iree_backend.compile.recipes import ladder
from workers.iree_backend.lower import lower
from workers.iree_backend.mlir.locations import nodes_at
from workers.iree_backend.mlir.tools import stock_compiler
from workers.iree_backend.stages.refusing import refusal
from workers.version import installed

_BLAMED = re.compile(r'"n(\d+)[^\n]*error:')


class NotCompiledError(Exception):
    def __init__(self, message, blamed=()):
        super().__init__(message)
        self.blamed = set(blamed)


class NoKernelError(Exception):
    """None of the farm's own kernels fits, so the next recipe is the first."""


class RunError(Exception):
    """The lowering raised, or the code failed or crashed on valid inputs."""


def prepared(case):
    """The case after the driver's passes, or the reason why the driver would not have it compiled."""
    model = ir.serde.deserialize_model(copy.deepcopy(case.model))
    upgrade_opset(model)
    shapes = fold_shapes(model)
    shapes = fold_shapes(model) if widen_float16(model, shapes) else shapes
    reasons = (refusal(node, shapes) for node in model.graph.all_nodes())
    return next(filter(None, reasons), None) or ir.serde.serialize_model(model)


def _renamed(proto, prefix):
    model = ir.serde.deserialize_model(copy.deepcopy(proto))
    for graph in (model.graph, *model.graph.subgraphs()):
        for value in {
            *graph.inputs,
            *graph.initializers.values(),
            *(v for node in graph for v in node.outputs),
        }:
            value.name = value.name and prefix + value.name
        for node in graph:
            node.name = None
    return ir.serde.serialize_graph(model.graph)


def _merged(models):
    whole = onnx.ModelProto(ir_version=models[0].ir_version)
    versions = {each.domain: each.version for model in models for each in model.opset_import}
    whole.opset_import.extend(onnx.helper.make_opsetid(*each) for each in versions.items())
    for number, model in enumerate(models):
        graph = _renamed(model, f"c{number}_")
        del graph.value_info[:]
        for value in graph.output:
            value.ClearField("type")
        for dim in (dim for value in graph.input for dim in value.type.tensor_type.shape.dim):
            if dim.dim_param:
                dim.dim_param = f"c{number}_{dim.dim_param}"
        whole.graph.MergeFrom(graph)
    return ir.serde.deserialize_model(whole)


def _origin(value):
    """The number of the case that a value is from, and its name there."""
    number, _, name = value.name.removeprefix("c").partition("_")
    return int(number), name


def _cases_at(nodes, use):
    return [_origin(use.nodes[int(number)].outputs[0])[0] for number in nodes]


class Bench:
    """`folder` keeps the compiler's answers, by the MLIR and the flags."""

    def __init__(self, folder, target):
        self._folder, self._target, self._process = folder, resolve_target(target), None
        folder.mkdir(parents=True, exist_ok=True)

    def close(self):
        if self._process:
            self._process.shutdown()
        self._process = None

    def rungs(self, models, *, kernels):
        """What a build tries, in its order."""
        ops = {node.op_type for model in models for node in model.graph.node}
        recipes = ladder(self._target, ops, data_tiling=True, extra=())
        return [each for each in recipes if kernels or not each.kernels]

    def results(self, cases, models, expected, rung):
        """For each case and run, the outputs."""
        model = _merged(models)
        (use,) = encapsulate(model, ShapeAnalysis(model), [list(model.graph)])
        try:
            lowered = lower(use.shard, open_shard(use.shard)[0], PassRunner(), rung, self._target)
            mlir = lowered.to_mlir()
        except NotImplementedError as error:
            raise (NoKernelError if rung.kernels else NotCompiledError)(str(error)) from error
        except Exception as error:
            raise RunError(f"it could not be lowered: {error!r}") from error
        module = self._compiled(mlir, subnormals.kept(self._target, (*self._target.flags, *rung.flags)), use)
        inputs, outputs = list(map(_origin, use.inputs)), list(map(_origin, use.outputs))
        runs = [
            [cases[number].runs[run % len(cases[number].runs)][name] for number, name in inputs]
            for run in range(max(len(case.runs) for case in cases))
        ]
        types = [expected[number][0][cases[number].outputs.index(name)].dtype for number, name in outputs]
        weights = [value.const_value.numpy() for value in use.parameters]
        complaints = lowered.complaints
        results = self._run(
            self._target.driver, module, weights, runs, [*types, *[np.dtype(np.int64)] * bool(complaints)]
        )
        for report in (run.pop() for run in results if complaints):
            if report[0]:
                raise RunError(f"a guard refused valid inputs: {complaints[report[0] - 1]}, {report[1:]}")
        found = [dict(zip(outputs, run, strict=True)) for run in results]
        return [
            [[run[number, name] for name in case.outputs] for run in found[: len(case.runs)]]
            for number, case in enumerate(cases)
        ]

    def _compiled(self, mlir, flags, use):
        """For a GPU, in two halves as in a build."""
        if self._target.is_cpu:
            return self._through_iree(mlir, flags, use)
        paused = self._through_iree(mlir, (*flags, gpu_kernels.PAUSING, "--emit-mlir-bytecode"), use)
        try:
            mended = gpu_kernels.mended(paused.read_bytes())
        except NotImplementedError as error:
            raise NotCompiledError(str(error), _cases_at(nodes_at(str(error)), use)) from error
        return self._through_iree(mended, (*flags, gpu_kernels.RESUMING), use)

    def _through_iree(self, mlir, flags, use):
        key = hashlib.sha256(
            repr((installed("iree-base-compiler"), flags, subnormals.files(flags), mlir)).encode()
        ).hexdigest()
        module, errors = (self._folder / f"{key}.{kind}" for kind in ("vmfb", "errors"))
        if not module.exists() and not errors.exists():
            for name, text in subnormals.files(flags).items():
                (self._folder / name).write_bytes(text)
            quiet = ("--mlir-disable-threading", "--mlir-print-op-on-diagnostic=false")
            done = subprocess.run(
                [stock_compiler(), "-", *flags, *quiet],
                input=mlir.encode(),
                capture_output=True,
                cwd=self._folder,
            )
            (errors if done.returncode else module).write_bytes(
                done.stderr if done.returncode else done.stdout
            )
        if module.exists():
            return module
        text = errors.read_text(errors="replace")
        blamed = _cases_at(_BLAMED.findall(text), use)
        first = next((line for line in text.splitlines() if "error" in line), text[:200])
        raise NotCompiledError(first.partition("error: ")[2][:200] or first[:200], blamed)

    def _run(self, *arguments):
        self._process = self._process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._process.submit(run_module, *arguments).result()
        except (BrokenProcessPool, RuntimeError, ValueError, IndexError) as error:
            self.close()
            raise RunError(str(error)[:300]) from error
