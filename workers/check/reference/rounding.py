"""Measures how far a graph amplifies rounding, by making each inexact op round in another way."""

import itertools
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from farm_runtime.bundle.narrowing import STEPS
from farm_runtime.bundle.precision import Precision
from farm_runtime.engines.reference import Reference
from passes.ops import Trait, record_of, signature_of
from passes.ops.record.signatures import operand_at
from workers.check.compare import Array
from workers.check.reference.adapting import adapt
from workers.check.reference.editing import Nodes, all_nodes, bodies, replace_nodes, standard_opset
from workers.check.reference.exact_products import may_round_input

_EPSILON: dict[int, float] = {
    TensorProto.DOUBLE: 2.0**-52,
    TensorProto.FLOAT: 2.0**-23,
    TensorProto.FLOAT16: 2.0**-10,
    TensorProto.BFLOAT16: 2.0**-7,
}
_ULPS_OF_A_SUM = 16

_LEAN = "rounding.lean"
_LEAN_UNIT = 2.0**-14
_LEANS = (1, -1, 0.5)
"""A quantiser's scale is moved by these many units, one for each run.

Right code may round a value that is nearly a tie to the other step, and in a deep graph one such flip grows.
Random noise would seldom flip the same value, but between them a lean up and a lean down flip every such value.
"""
_FURTHER_LEANS = (2, -2, 3, -3, 4, -4, 1.5, -1.5)
_SHIFT_PER_LEAN = 0.037
_TOP_OF_A_ROW = 4
"""The largest element of a rotated row, over their root mean square."""


class Rerounded:
    """A model whose results are as right as the original's. Each run differs.

    `types` names the values to disturb, with their element types. Those in `steady` are left alone.
    The operands of products are rounded as `precision` has them. A MatMulNBits whose `accuracy_level`
    allows it gets its input rounded to 8 bits.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        types: Mapping[str, int],
        *,
        steady: Collection[str] = (),
        precision: Precision = "exact",
        threads: int = 0,
        data_folder: str | None = None,
    ) -> None:
        noisy = onnx.ModelProto()
        noisy.CopyFrom(model)
        if all(each.domain for each in noisy.opset_import):  # It holds only onnxruntime's own ops.
            noisy.opset_import.add(domain="", version=21)
        quantises = any(_quantises(node) and node.output[0] not in steady for node in all_nodes(model.graph))
        routes = any(record_of(node).has(Trait.ROUTES) for node in all_nodes(model.graph))
        self.leans = (*_LEANS, *(_FURTHER_LEANS if quantises or routes or precision != "exact" else ()))
        """One for each run. How far coarse rounding strays, and a near tie of experts falls, is a matter of chance."""
        self._precision, self._weights = (
            precision,
            _constant_values(noisy.graph) if precision == "int8" else (),
        )
        self._types, self._opset, self._seeds = dict(types), standard_opset(noisy), itertools.count()
        replace_nodes(
            noisy.graph, lambda node: [node] if next(iter(node.output), "") in steady else self._noisy(node)
        )
        adapt(noisy.graph, self._types)
        noisy.graph.input.append(helper.make_tensor_value_info(_LEAN, TensorProto.DOUBLE, []))
        self._reference = Reference(noisy.SerializeToString(), threads=threads, data_folder=data_folder)
        self.output_names = self._reference.output_names

    def run(self, feeds: Mapping[str, Array], lean: float) -> list[Array]:
        return self._reference.run({**feeds, _LEAN: np.array(lean, np.float64)})

    def _noisy(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        types, record, stem = self._types, record_of(node), "".join(node.output)
        before, after = Nodes(f"{stem}.before"), Nodes(f"{stem}.after")
        if (
            record.has(Trait.PROJECTS)
            and node.input[1] in self._weights
            and node.input[0] not in self._weights
        ):
            flips, kind = {each.name: each.i for each in node.attribute}, types.get(node.input[1], 0)
            for operand, axis in enumerate((-1 - flips.get("transA", 0), -2 + flips.get("transB", 0))):
                node.input[operand] = self._as_if_int8(before, node.input[operand], axis, kind)
        rounds_within = record.has(Trait.QUANTISES | Trait.AMPLIFIES) or bool(node.domain)
        if rounds_within and node.input and types.get(node.input[0]) in _EPSILON:
            node.input[0] = self._disturbed(before, node.input[0], types[node.input[0]], 4)
        factors = node.input[: record.factors * (self._precision == "bf16")]
        for kind in {types.get(name, 0) for name in factors} & {TensorProto.FLOAT, TensorProto.FLOAT16}:
            node.input[: len(factors)] = [_as_bfloat16(before, name, kind) for name in factors]
        if may_round_input(node):
            node.input[0] = _as_int8_blocks(before, node, self._opset)
        result = signature_of(node).result
        place = result.scale if result else None
        if place is not None and types.get(scale := operand_at(node.input, place) or "") in _EPSILON:
            node.input[place] = _leaning(before, scale, types[scale])
            types[node.input[place]] = types[scale]
        for index, name in enumerate(node.output):
            # Dequantising rounds once, and mostly weights, which are many: the sums that they enter stand for it.
            is_exact = record.has(Trait.EXACT | Trait.QUANTISES) or node.op_type == "DequantizeLinear"
            if not is_exact and types.get(name) in _EPSILON:
                # Narrow types are summed in float32, and so rounded only once.
                once = record.has(Trait.ROUNDS_ONCE) or types[name] in (
                    TensorProto.FLOAT16,
                    TensorProto.BFLOAT16,
                )
                node.output[index] = f"{name}.exact"
                types[node.output[index]] = types[name]
                self._disturbed(
                    after, node.output[index], types[name], 1 if once else _ULPS_OF_A_SUM, into=name
                )
        return [*before, node, *after]

    def _as_if_int8(self, nodes: Nodes, source: str, axis: int, element_type: int) -> str:
        """After the rotation, the error of rounding is noise, evenly spread along the `axis` that is summed."""
        if element_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
            return source
        value = nodes.op("Cast", source, to=TensorProto.FLOAT)
        size = nodes.op("Sqrt", nodes.along("ReduceMean", nodes.op("Mul", value, value), axis, self._opset))
        half_step = nodes.op("Mul", size, nodes.scalar(TensorProto.FLOAT, _TOP_OF_A_ROW / STEPS / 2))
        noise = nodes.op("Mul", nodes.noise_like(value, self._opset, next(self._seeds)), half_step)
        return nodes.op("Cast", nodes.op("Add", value, noise), to=element_type)

    def _disturbed(
        self, nodes: Nodes, source: str, element_type: int, ulps: int, into: str | None = None
    ) -> str:
        if element_type == TensorProto.BFLOAT16:
            wide = nodes.op("Cast", source, to=TensorProto.FLOAT)
            times = int(_EPSILON[element_type] / _EPSILON[TensorProto.FLOAT])
            wide = self._disturbed(nodes, wide, TensorProto.FLOAT, ulps * times)
            self._types[result := nodes.op("Cast", wide, to=element_type, into=into)] = element_type
            return result
        noise = nodes.noise_like(source, self._opset, next(self._seeds))
        if element_type != TensorProto.FLOAT:
            noise = nodes.op("Cast", noise, to=element_type)
        share = nodes.op("Mul", noise, nodes.scalar(element_type, _EPSILON[element_type] * ulps))
        return nodes.op("Mul", source, nodes.op("Add", share, nodes.scalar(element_type, 1.0)), into=into)


def _constant_values(graph: onnx.GraphProto) -> set[str]:
    """The names of those that no input leads to, in bodies too."""
    graphs = (graph, *(body for node in all_nodes(graph) for body in bodies(node)))
    found = {"", *(tensor.name for each in graphs for tensor in each.initializer)}
    for node in all_nodes(graph):
        found.update(node.output if found.issuperset(node.input) and not bodies(node) else ())
    return found


def _quantises(node: onnx.NodeProto) -> bool:
    return record_of(node).has(Trait.QUANTISES) or signature_of(node).result is not None


def _as_bfloat16(nodes: Nodes, source: str, element_type: int) -> str:
    """Keeps 8 significant bits by Veltkamp's split, which needs no bfloat16 in the model's opset.

    A lean of 1 rounds as code does. Any other scales the value first, and so gives other errors of that size.
    """
    one = nodes.scalar(TensorProto.DOUBLE, 1.0)
    shift = nodes.op("Mul", nodes.op("Sub", _LEAN, one), nodes.scalar(TensorProto.DOUBLE, _SHIFT_PER_LEAN))
    factor = nodes.op("Cast", nodes.op("Add", one, shift), to=TensorProto.FLOAT)
    value = nodes.op("Mul", nodes.op("Cast", source, to=TensorProto.FLOAT), factor)
    raised = nodes.op("Mul", value, nodes.scalar(TensorProto.FLOAT, 2.0**16 + 1))
    rounded = nodes.op("Sub", raised, nodes.op("Sub", raised, value))
    return nodes.op("Cast", nodes.op("Div", rounded, factor), to=element_type)


def _as_int8_blocks(nodes: Nodes, product: onnx.NodeProto, opset: int) -> str:
    """Each block of the input, rounded to 127 steps on either side of 0. Any lean but 1 makes them a little longer."""
    integers = nodes.integers
    sizes = {each.name: each.i for each in product.attribute}
    width, block, padding = sizes["K"], sizes["block_size"], -sizes["K"] % sizes["block_size"]
    source = product.input[0]
    rows = nodes.op("Reshape", nodes.op("Cast", source, to=TensorProto.FLOAT), integers(-1, width))
    blocks = nodes.op("Reshape", nodes.op("Pad", rows, integers(0, 0, 0, padding)), integers(-1, block))
    largest = nodes.along("ReduceMax", nodes.op("Abs", blocks), 1, opset)
    shift = nodes.op(
        "Sub", nodes.op("Cast", _LEAN, to=TensorProto.FLOAT), nodes.scalar(TensorProto.FLOAT, 1.0)
    )
    steps = nodes.op("Sub", nodes.scalar(TensorProto.FLOAT, 127.0), nodes.op("Abs", shift))
    step = nodes.op("Max", nodes.op("Div", largest, steps), nodes.scalar(TensorProto.FLOAT, 2.0**-126))
    rounded = nodes.op("Mul", nodes.op("Round", nodes.op("Div", blocks, step)), step)
    rows = nodes.op("Reshape", rounded, integers(-1, width + padding))
    kept = nodes.op("Slice", rows, integers(0), integers(width), integers(1))
    return nodes.op("CastLike", nodes.op("Reshape", kept, nodes.op("Shape", source), allowzero=1), source)


def _leaning(nodes: Nodes, scale: str, element_type: int) -> str:
    unit = nodes.scalar(TensorProto.DOUBLE, max(_LEAN_UNIT, _EPSILON[element_type]))
    factor = nodes.op("Add", nodes.op("Mul", _LEAN, unit), nodes.scalar(TensorProto.DOUBLE, 1.0))
    leaning = nodes.op("Mul", nodes.op("Cast", scale, to=TensorProto.DOUBLE), factor)
    return nodes.op("Cast", leaning, to=element_type)
