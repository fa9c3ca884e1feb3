"""Finds the sizes that the data decide, such as a sum of predicted durations, before any tensor has them."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from farm_runtime.engines.reference import Reference
from passes.graph.edges import operands
from passes.shapes import ShapeAnalysis, Symbol
from workers.check.compare import Array
from workers.check.reference.editing import only_for

_Stage = dict[Symbol, list[str]]
"""Symbols, each with the names of the values that tell it."""
_ENDLESS = 1 << 62
_SHAPE = ".shape"


class Foresight:
    """Runs the graph up to the first such sizes, then up to those that follow from them, and so on."""

    def __init__(self, proto: onnx.ModelProto, graph: ir.Graph, shapes: ShapeAnalysis) -> None:
        """`proto` is what onnxruntime runs for `graph`."""
        stages: dict[int, _Stage] = {}
        seen: set[Symbol] = set()
        depths: dict[ir.Value, int] = {}
        for node in graph:
            depth = max((depths.get(value, 0) for value in operands(node)), default=0)
            dims = (dim for value in node.outputs if value.name for dim in shapes.info(value).shape or ())
            new = [symbol for dim in dims for symbol in dim.symbols() if symbol not in seen]
            seen.update(new)
            is_used = any(value.uses() for value in node.outputs)
            told = {symbol: names for symbol in new if (names := _tellers(symbol, node))}
            if told := {s: names for s, names in told.items() if is_used or not names[0].endswith(_SHAPE)}:
                stages.setdefault(depth, {}).update(told)
            depths |= dict.fromkeys(node.outputs, depth + bool(told))
        self._stages = [(stage, _up_to(proto, stage)) for _, stage in sorted(stages.items())]

    def sizes(self, feeds: Mapping[str, Array]) -> Iterator[dict[str, int]]:
        """After each stage, all that are known. The next stage makes tensors of those sizes."""
        known: dict[str, int] = {}
        for stage, reference in self._stages:
            values = dict(zip(reference.output_names, reference.run(feeds), strict=True))
            for symbol, names in stage.items():
                known[symbol.name] = _size(symbol, [values[name] for name in names])
            yield known


def _tellers(symbol: Symbol, node: ir.Node) -> list[str]:
    """Most ops, such as NonZero or Reshape, make no more than they were given, and so can be run to find out."""
    if symbol.source is None or symbol.source not in (
        node.inputs if symbol.kind == "value" else node.outputs
    ):
        return []
    if symbol.kind == "value":
        return [symbol.source.name or ""]
    if node.op_type == "Range":
        return [value.name or "" for value in node.inputs if value]
    return [f"{symbol.source.name}{_SHAPE}"]


def _size(symbol: Symbol, arrays: Sequence[Array]) -> int:
    numbers = np.concatenate([array.astype(np.float64).reshape(-1) for array in arrays])
    with np.errstate(all="ignore"):
        size = np.ceil((numbers[1] - numbers[0]) / numbers[2]) if len(arrays) > 1 else numbers[symbol.index]
    return max(int(size), 0) if math.isfinite(size) else _ENDLESS


def _up_to(proto: onnx.ModelProto, stage: _Stage) -> Reference:
    part = onnx.ModelProto()
    part.CopyFrom(proto)
    del part.graph.output[:]
    names = dict.fromkeys(name for names in stage.values() for name in names)
    measured = (name for name in names if name.endswith(_SHAPE))
    part.graph.node.extend(onnx.helper.make_node("Shape", [n.removesuffix(_SHAPE)], [n]) for n in measured)
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for end in part.graph.output:  # onnxruntime infers no type for a result that is also an input.
        end.MergeFrom(next((each for each in part.graph.input if each.name == end.name), end))
    only_for(part.graph)
    return Reference(part.SerializeToString(), threads=1)
