"""Fits generated scales and zero points to the values that they will meet, as a quantiser does.

Otherwise a few layers are enough to saturate every result, or to shrink it to its zero point, and hide any fault.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from passes.graph.edges import operands, post_order
from passes.ops import Trait, record_of, signature_of
from passes.ops.record.roles import Kind
from passes.ops.record.signatures import Places, operand_at
from workers.check.compare import Array
from workers.check.drawing.values import power_of_two
from workers.check.reference.adapting import adapt

_CLIPPED_PERCENT = 0.3
"""On each side, so that both clamps are at work."""
_RECTIFIED_EVERY = 3
"""A quantiser folds a Relu into the zero point, which it puts at the end of the range."""
_MEASUREMENTS = 8


def has_scales_to_fit(graph: ir.Graph, parameters: Collection[str]) -> bool:
    return any(_name_at(node, places.scale) in parameters for node in graph if (places := _result(node)))


def steady_values(graph: ir.Graph, types: Mapping[str, ir.DataType], parameters: Collection[str]) -> set[str]:
    """Those that all right code computes to the bit, if scales are powers of two and zero points are even.

    Their sums are then short enough for float32, in any order, and ONNX says which way a tie goes.
    """
    given = {value.name or "" for value in (*graph.inputs, *graph.initializers.values())}
    stored = {name for name in given if name in types and types[name].is_integer()}
    summed: set[str] = set()
    floats = given - stored
    for node in graph:
        op, found = node.op_type, signature_of(node)
        scales = {_name_at(node, each.scale) for each in (*found.operands, found.result) if each} - {""}
        read = {value.name or "" for value in operands(node)} - scales
        made = {value.name or "" for value in node.outputs}
        is_plain = all(node.attributes.get_float(name, 1.0) == 1.0 for name in ("alpha", "beta"))
        if not is_plain or any(name not in parameters or types[name] != ir.DataType.FLOAT for name in scales):
            continue
        if op == "QuantizeLinear":
            stored |= made if read <= stored | summed | floats else set()
        elif record_of(node).has(Trait.CHOOSES):
            next((each for each in (stored, summed, floats) if read <= each | stored), set()).update(made)
        elif op == "DequantizeLinear" and read <= stored:
            (stored if types[_name_at(node, 0)].bitwidth <= 8 else summed).update(made)
        elif found.rounds_once and read <= stored:
            stored |= made
        elif op in ("Add", "Sub") or (
            _is_plain_product(node) and {_name_at(node, 0), _name_at(node, 1)} <= stored
        ):
            summed |= made if read <= stored | summed else set()
    return (stored | summed) - given


class Calibration:
    """Goes through the graph once, and runs each node after the scales before it are settled."""

    def __init__(
        self,
        graph: bytes,
        model: ir.Model,
        types: Mapping[str, ir.DataType],
        feeds: Mapping[str, Array],
        parameters: Collection[str],
        *,
        dyadic: bool,
        threads: int,
    ) -> None:
        """`model` is `graph`, parsed. With `dyadic`, scales are powers of two and zero points are even."""
        self._proto = onnx.load_from_string(graph)
        self._types, self._dyadic, self._threads = types, dyadic, threads
        self._waiting = dict(zip(model.graph, self._proto.graph.node, strict=True))
        self._values = dict(feeds)
        self._unsettled = set(parameters)
        """The parameters that no node has read yet."""
        self._fitted = 0

    def fitted(self) -> Mapping[str, Array]:
        """Has the parameters, by name. If onnxruntime cannot run some node alone, the rest stay as they were."""
        with contextlib.suppress(OnnxRuntimeError):
            for node in list(self._waiting):
                if (places := _result(node)) and _name_at(node, places.scale) in self._unsettled:
                    self._fit(node, places)
                elif _is_plain_product(node):
                    self._fit_bias(node)
        return self._values

    def _fit(self, node: ir.Node, places: Places) -> None:
        self._run(post_order(operands(node), set(self._waiting)))
        scale, zero = _name_at(node, places.scale), _name_at(node, places.zero_point)
        dtype = self._types.get(node.outputs[0].name or "")
        if scale not in self._unsettled or dtype is None or not dtype.is_integer():
            return
        least, most = int(dtype.min), int(dtype.max)
        is_free = zero in self._unsettled
        if is_free:
            self._values[zero] = np.full_like(self._values[zero], (least + most + 1) // 2)
        centre = float(np.mean(self._values.get(zero, 0)))
        drawn = self._values[scale]
        factor, low, high = self._measure(node, scale, centre, least, most)
        self._fitted += 1
        if is_free and high > -low / 2 and self._fitted % _RECTIFIED_EVERY == 0 and node.outputs[0].uses():
            low = 0.0
        if high == low:
            step, factor = 1.0, 1.0
        elif is_free:
            step = (high - low) / (most - least)
            # Zero points that differ show code that takes one channel's for all.
            points = least - low / step + np.arange(self._values[zero].size) % 5 * 2
            whole = np.clip(points, least, most).astype(np.int64) & (~1 if self._dyadic else -1)
            self._values[zero] = whole.astype(dtype.numpy()).reshape(self._values[zero].shape)
        else:
            step = max(high / max(most - centre, 1), -low / max(centre - least, 1))
        step *= 2**0.5 if self._dyadic else 1  # So that it is rounded up to a power of two.
        self._set_scale(scale, drawn.astype(np.float64) * factor * step)

    def _measure(
        self, node: ir.Node, scale: str, centre: float, least: int, most: int
    ) -> tuple[float, float, float]:
        """A factor for the scale at which the result is neither clipped nor tiny, and its range there, in steps."""
        piece, drawn, factor = self._piece([node]), self._values[scale], 2.0
        for attempt in range(1, _MEASUREMENTS + 1):
            trying = {**self._values, scale: np.asarray(drawn * factor, drawn.dtype)}
            result = piece.run(trying)[node.outputs[0].name or ""]
            steps = result.reshape(-1)[:: result.size // 8192 | 1].astype(np.float64) - centre
            if not steps.size:
                return 1.0, 0.0, 0.0
            clipped = np.mean((steps != 0) & ((steps == least - centre) | (steps == most - centre)))
            largest = max(float(np.abs(steps).max()), 0.25) / (most - least)
            if attempt == _MEASUREMENTS or (clipped < 0.01 and largest > 1 / 16):
                break
            factor *= 6 if clipped >= 0.01 else largest * 4
        low, high = np.percentile(steps, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
        return factor, min(float(low), 0.0), max(float(high), 0.0)

    def _fit_bias(self, node: ir.Node) -> None:
        """Its scale is only near the product of the others. Code cannot know that a model's is equal to it."""
        sources = [value and value.producer() for value in node.inputs]
        scales = [_name_at(each, 1) for each in sources if each and each.op_type == "DequantizeLinear"]
        if len(scales) == 3 and scales[2] in self._unsettled and all(name in self._values for name in scales):
            data, weight, bias = (self._values[name].astype(np.float64) for name in scales)
            self._set_scale(scales[2], 0.9 * bias / bias.mean() * data.mean() * weight.mean())

    def _set_scale(self, name: str, scale: Array) -> None:
        dtype = self._values[name].dtype
        scale = np.maximum(scale, 2.0**-14 if dtype == np.float16 else 2.0**-100)
        self._values[name] = np.asarray(power_of_two(scale) if self._dyadic else scale, dtype)
        self._unsettled.remove(name)

    def _run(self, nodes: Sequence[ir.Node]) -> None:
        if nodes:
            piece = self._piece(nodes)
            self._values |= piece.run(self._values)
            self._unsettled -= set(piece.inputs)
        for node in nodes:
            del self._waiting[node]

    def _piece(self, nodes: Sequence[ir.Node]) -> "_Subgraph":
        read = dict.fromkeys(value.name or "" for node in nodes for value in operands(node))
        inputs = [name for name in read if name in self._values]
        graph = onnx.helper.make_graph(
            [self._waiting[node] for node in nodes],
            "piece",
            [onnx.helper.make_tensor_value_info(name, self._types[name], None) for name in inputs],
            [onnx.ValueInfoProto(name=value.name) for node in nodes for value in node.outputs if value.name],
            [tensor for tensor in self._proto.graph.initializer if tensor.name in read],
        )
        adapt(graph, self._types)
        model = onnx.ModelProto(
            ir_version=self._proto.ir_version, opset_import=self._proto.opset_import, graph=graph
        )
        return _Subgraph(Reference(model.SerializeToString(), threads=self._threads), inputs)


class _Subgraph:
    def __init__(self, reference: Reference, inputs: Sequence[str]) -> None:
        self._reference, self.inputs = reference, inputs

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        results = self._reference.run({name: values[name] for name in self.inputs})
        return dict(zip(self._reference.output_names, results, strict=True))


def _result(node: ir.Node) -> Places | None:
    return signature_of(node).result


def _name_at(node: ir.Node, place: int | None) -> str:
    value = operand_at(node.inputs, place)
    return (value and value.name) or ""


def _is_plain_product(node: ir.Node) -> bool:
    """It multiplies its first operand by a weight, which is its second."""
    record = record_of(node)
    return record.has(Trait.CONTRACTION) and record.values.get(1) is Kind.SUMMED
