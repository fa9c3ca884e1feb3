"""Does the arithmetic of `precision=int8` plainly, and follows the code's own roundings.

Right code may round a near-tie the other way, and two products later that one flip has changed every rounding.
Allowing for that would hide an error of a percent. So the code shows its integers. Each must be a right rounding
of what onnxruntime has at that point, and onnxruntime then goes on from them. All that is left between the two is
the rounding of float32.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from farm_runtime.bundle.narrowing import STEPS, NarrowMatrix, factors_of, runs_of
from farm_runtime.engines.reference import Reference
from workers.check.compare import Array, Compared
from workers.check.reference.adapting import adapt
from workers.check.reference.editing import Nodes, replace_nodes, standard_opset
from workers.messages.results import Narrowing, Witness


def narrowed(weights: Sequence[Array], narrowing: Narrowing) -> list[Array]:
    """As the code takes them."""
    drawn = {place: _drawn_factors(each) for each in narrowing.witnesses for place in each.own_weights}
    taken = list(weights)
    for place, axis in narrowing.weights.items():
        matrix = NarrowMatrix(weights[place].shape, axis)
        taken[place] = matrix.of(weights[place], drawn.get(place, factors_of(matrix.depth)))
    return taken


class Follower:
    def __init__(self, graph: bytes, types: Mapping[str, int], narrowing: Narrowing, threads: int) -> None:
        self._narrowing = narrowing
        self._nodes = {node: place for place, each in enumerate(narrowing.witnesses) for node in each.nodes}
        self._weights: tuple[Sequence[Array], list[Array]] | None = None
        self.model = self._following(onnx.load_from_string(graph))
        """It also takes the witnesses. For each of their nodes it also gives the rotated rows, and their scales."""
        adapted = copy.deepcopy(self.model)
        adapt(adapted.graph, types)
        self._reference = Reference(adapted.SerializeToString(), threads=threads)

    def compared(
        self, inputs: Sequence[Array], weights: Sequence[Array], results: Sequence[Array]
    ) -> tuple[dict[str, Array], list[Compared]]:
        """The feeds of `model` for a run of the code that gave these `results`, and what must agree."""
        witnesses = self._narrowing.witnesses
        count = len(results) - len(witnesses)
        integers = [
            _centred(array, each.depth) for each, array in zip(witnesses, results[count:], strict=True)
        ]
        given = (*inputs, *self._restored(weights), *integers)
        feeds = {value.name: array for value, array in zip(self.model.graph.input, given, strict=True)}
        expected, compared = self._reference.run(feeds), []
        for place, (node, witness) in zip(itertools.count(count, 2), self._nodes.items()):
            rows, scales, own = expected[place], expected[place + 1], integers[witness]
            with np.errstate(
                all="ignore"
            ):  # The nearest rows that would have been rounded to these integers.
                nearest = np.fmin(np.fmax(rows, (own - 0.5) * scales), (own + 0.5) * scales)
            compared.append(Compared(f"the rounded input of {node}", place, nearest, rows))
        return feeds, [
            *compared,
            *(Compared(f"output {n}", n, results[n], expected[n]) for n in range(count)),
        ]

    def _restored(self, weights: Sequence[Array]) -> list[Array]:
        if self._weights is None or self._weights[0] is not weights:
            self._weights = weights, narrowed(weights, self._narrowing)
            for place, axis in self._narrowing.weights.items():
                self._weights[1][place] = NarrowMatrix(weights[place].shape, axis).restored(
                    self._weights[1][place]
                )
        return self._weights[1]

    def _following(self, model: onnx.ModelProto) -> onnx.ModelProto:
        if not standard_opset(model):  # It holds only onnxruntime's own ops.
            model.opset_import.add(domain="", version=21)
        graph, depths = model.graph, [each.depth for each in self._narrowing.witnesses]
        for value in graph.input:  # float16 could not hold what a narrowed weight stands for.
            if value.name in {f"p{place}" for place in self._narrowing.weights}:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for place, witness in enumerate(self._narrowing.witnesses):
            graph.initializer.append(
                numpy_helper.from_array(_drawn_factors(witness), f"witness{place}.factors")
            )
            graph.input.append(helper.make_tensor_value_info(f"witness{place}", TensorProto.FLOAT, None))
        for node, what in itertools.product(self._nodes, ("rows", "scales")):
            graph.output.add(name=f"{node}.{what}")
        for block in {block for depth in depths for *_, block in runs_of(depth)}:
            graph.initializer.append(numpy_helper.from_array(_hadamard(block), f"hadamard{block}"))

        def followed(node: onnx.NodeProto) -> list[onnx.NodeProto]:
            if (place := self._nodes.get(node.name)) is None:
                return [node]
            return _followed(node, f"witness{place}", depths[place], standard_opset(model))

        replace_nodes(graph, followed)
        return model


def _centred(witness: Array, depth: int) -> Array:
    """Its buffer has a few elements to spare, and unsigned bytes count from their middle."""
    rows = witness[: len(witness) // depth * depth].reshape(-1, depth)
    return np.asarray(rows - np.float32(128 * (rows.dtype == np.uint8)))


def _drawn_factors(witness: Witness) -> Array:
    gains = np.random.default_rng(witness.own_weights).lognormal(0, 0.5, witness.depth)
    return factors_of(witness.depth, gains if witness.own_weights else None)


def _hadamard(block: int) -> Array:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def _followed(node: onnx.NodeProto, integers: str, depth: int, opset: int) -> list[onnx.NodeProto]:
    """The node stays, with its input as the integers leave it."""
    nodes, factors = Nodes(f"{node.name}.followed"), f"{integers}.factors"
    is_flipped = any(each.name == "transA" and each.i for each in node.attribute)

    def upright(source: str) -> str:
        return nodes.op("Einsum", source, equation="...ij->...ji") if is_flipped else source

    def turned(source: str, *, back: bool, into: str | None = None) -> str:
        parts = []
        for start, end, block in runs_of(depth):
            run = nodes.op("Slice", source, *map(nodes.integers, (start, end, 1)))
            blocks = nodes.op("Reshape", run, nodes.integers(-1, block))
            mixed = nodes.op("Gemm", blocks, f"hadamard{block}", alpha=1 / block if back else 1.0)
            parts.append(nodes.op("Reshape", mixed, nodes.integers(-1, end - start)))
        return nodes.op("Concat", *parts, axis=1, into=into)

    x = upright(nodes.op("Cast", node.input[0], to=TensorProto.FLOAT))
    scaled = nodes.op("Mul", nodes.op("Reshape", x, nodes.integers(-1, depth)), factors)
    rows = turned(scaled, back=False, into=f"{node.name}.rows")
    tops = nodes.along("ReduceMax", nodes.op("Abs", rows), 1, opset)
    # NaN for a row that is not finite, which onnxruntime's maximum may overlook.
    flaws = nodes.along("ReduceSum", nodes.op("Sub", rows, rows), 1, opset)
    steps = nodes.scalar(TensorProto.FLOAT, STEPS)
    scales = nodes.op("Div", nodes.op("Add", tops, flaws), steps, into=f"{node.name}.scales")
    rounded = nodes.op("Div", turned(nodes.op("Mul", integers, scales), back=True), factors)
    shaped = upright(nodes.op("Reshape", rounded, nodes.op("Shape", x), allowzero=1))
    node.input[:2] = [nodes.op("CastLike", each, node.input[0]) for each in (shaped, node.input[1])]
    return [*nodes, node]
