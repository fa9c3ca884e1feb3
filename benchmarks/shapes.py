"""The shape analysis beside other tools, and how it scales: `python -m benchmarks.shapes [MODEL ...]`.

With models, it compares; that needs `pip install onnx-shape-inference`. With none, it times generated
graphs. Stored shapes are removed first. A value is resolved if each of its dims is a number or an
expression of the input dims. Times are CPU seconds, the best of three, and leave out loading.
"""

import argparse
import gc
import logging
import re
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import onnx_ir as ir

from benchmarks import graphs
from farm.model.source import Source
from passes.folding import fold_shapes
from passes.shapes import ShapeAnalysis, Unknown

_REPEATS = 3
Shapes = list[Sequence[object] | None]
Tool = Callable[[ir.Model], tuple[float, Shapes]]


def _values(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph for value in node.outputs if value.name]


def _load(path: Path) -> ir.Model:
    model = ir.load(path)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
            if not value.is_graph_output():
                value.type = None
    return model


def _start() -> float:
    gc.collect()
    return time.process_time()


def _stored(model: ir.Model) -> Shapes:
    return [None if value.shape is None else list(value.shape) for value in _values(model)]


def _ours(model: ir.Model) -> tuple[float, Shapes]:
    values, start = _values(model), _start()
    analysis = ShapeAnalysis(model)
    shapes = [analysis.shape(value) for value in values]
    return time.process_time() - start, [None if isinstance(shape, Unknown) else shape for shape in shapes]


def _onnx_shape_inference(model: ir.Model) -> tuple[float, Shapes]:
    infer, start = import_module("onnx_shape_inference").infer_symbolic_shapes, _start()
    model = infer(model, warn_on_missing=False)
    return time.process_time() - start, _stored(model)


def _onnxruntime(model: ir.Model) -> tuple[float, Shapes]:
    script = import_module("onnxruntime.tools.symbolic_shape_infer").SymbolicShapeInference
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):  # which the script cannot read
            value.const_value = ir.Tensor(tensor.numpy().copy(), name=value.name)
    proto, start = ir.to_proto(model), _start()
    # These are the steps of its infer_shapes, which would throw away a partial result.
    inference = script(int_max=2**31 - 1, auto_merge=True, guess_output_rank=False, verbose=0)
    inference._preprocess(proto)
    try:
        while inference.run_:
            inference._infer_impl()
    except Exception as error:
        print(f"    (onnxruntime's script stopped early: {error!r:.60})")
    inference._update_output_from_vi()
    return time.process_time() - start, _stored(ir.from_proto(inference.out_mp_))


def _fold(model: ir.Model) -> tuple[float, Shapes]:
    start = _start()
    fold_shapes(model)
    return time.process_time() - start, []


_TOOLS: dict[str, Tool] = {
    "ours": _ours,
    "onnx-shape-inference": _onnx_shape_inference,
    "onnxruntime": _onnxruntime,
}


def _foreign_names(shape: Sequence[object], inputs: set[str]) -> set[str]:
    functions = {"min", "max", "floor", "ceiling", "mod"}
    names = {name for dim in shape for name in re.findall(r"[A-Za-z_]\w*", str(dim))}
    return {name for name in names - inputs if name.lower() not in functions}


def _compare(name: str) -> None:
    path = Source.find(name).path
    model = _load(path)
    inputs = {
        str(dim) for value in model.graph.inputs for dim in value.shape or () if not isinstance(dim, int)
    }
    count = len(_values(model))
    folding = min(_fold(_load(path))[0] for _ in range(_REPEATS))
    print(f"{name}: {count} values; folding takes {folding:.2f} s")
    for label, tool in _TOOLS.items():
        try:
            seconds, shapes = min((tool(_load(path)) for _ in range(_REPEATS)), key=lambda run: run[0])
        except Exception as error:
            print(f"  {label:22} failed: {error!r:.80}")
            continue
        foreign = [_foreign_names(shape, inputs) for shape in shapes if shape is not None]
        print(
            f"  {label:22}{foreign.count(set()):6} resolved{len(foreign):6} with a rank"
            f"{len(set().union(*foreign)):6} other symbols{seconds:8.3f} s"
        )


def _scale() -> None:
    print(f"{'graph':14}{'nodes':>8}{'analysis':>12}{'growth':>8}{'folding':>12}{'growth':>8}")
    makers: list[Callable[[int], ir.Model]] = [graphs.chain, graphs.fan, graphs.random_graph]
    for make in makers:
        before: list[float] = []
        for nodes in (1_000, 10_000, 100_000):
            model = make(nodes)  # which has nothing to fold, so it serves every run
            times = [min(tool(model)[0] for _ in range(_REPEATS)) for tool in (_ours, _fold)]
            growth = [f"{now / then:.1f}x" for now, then in zip(times, before, strict=False)] or ["", ""]
            cells = "".join(f"{t:10.3f} s{g:>8}" for t, g in zip(times, growth, strict=True))
            print(f"{make.__name__:14}{nodes:8}{cells}")
            before = times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    names = parser.parse_args().models
    logging.disable(logging.WARNING)
    for name in names:
        _compare(name)
    if not names:
        _scale()


if __name__ == "__main__":
    main()
