"""onnxruntime's answers for a shard, on inputs for which ONNX defines one."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from passes.graph.edges import all_values
from passes.needs import needs_of
from passes.ops import Divisor, Indices, SizeAgreement
from passes.ops.elementwise.operators import truncates
from passes.shapes import Expr, ShapeAnalysis, Unknown
from workers.check.compare import Array
from workers.check.reading.paths import Choice, first_result
from workers.check.reading.sizes import Sizes
from workers.check.reference.adapting import adapt
from workers.check.reference.editing import Nodes, replace_nodes
from workers.check.reference.foresight import Foresight

_FILL = "open.fill"
_FILLS = (0.0, -math.inf, math.inf)
"""What a float becomes that its integer type cannot hold: 0, or either end of that type."""


def element_types(model: ir.Model, shapes: ShapeAnalysis) -> dict[str, ir.DataType]:
    """By name. No two values of a shard share one, even in different bodies."""
    types = {value.name: shapes.dtype(value) for value in all_values(model.graph) if value.name}
    return {name: dtype for name, dtype in types.items() if not isinstance(dtype, Unknown)}


class Oracle:
    def __init__(
        self,
        graph: bytes,
        model: ir.Model,
        shapes: ShapeAnalysis,
        types: Mapping[str, ir.DataType],
        threads: int,
    ) -> None:
        """`graph` computes what `model` does, with the same names."""
        proto = onnx.load_from_string(graph)
        self._outputs = len(proto.graph.output)
        at_top = {name for node in proto.graph.node for name in node.output}
        top = [node for node in model.graph if first_result(node) in at_top]
        casts = {
            first_result(n): kind for n in model.graph.all_nodes() if (kind := truncates(shapes.view(n)))
        }
        replace_nodes(proto.graph, lambda node: _filled(node, casts.get(next(iter(node.output), ""))))
        proto.graph.input.append(helper.make_tensor_value_info(_FILL, TensorProto.DOUBLE, []))
        self._held = [f"{name}.held" for name in casts if name in at_top]
        self._casts_in_bodies = len(self._held) < len(casts)
        self._conditions = {first_result(n): _name(n, 0) for n in top if n.op_type in ("If", "Where")}
        self._unwatched = {
            (name, side)
            for node in model.graph
            if (name := first_result(node)) not in self._conditions
            for side in (True, False)
        }
        self._needs = [
            (_name(node, need.place), need)
            for node in top
            for need in needs_of(node, shapes)
            if not isinstance(need, SizeAgreement)
        ]
        needs = (need for node in model.graph for need in needs_of(node, shapes))
        self._gaps = {need.left - need.right for need in needs if isinstance(need, SizeAgreement)}
        self._watched = list({*self._held, *self._conditions.values(), *(name for name, _ in self._needs)})
        for name in self._watched:
            proto.graph.node.append(helper.make_node("Identity", [name], [f"{name}.watched"]))
            proto.graph.output.append(onnx.ValueInfoProto(name=f"{name}.watched"))
        adapt(proto.graph, types)
        self._reference = Reference(proto.SerializeToString(), threads=threads)
        self._foresight = Foresight(proto, model.graph, shapes)

    def run(
        self, feeds: Mapping[str, Array], sizes: Sizes, can_afford: Callable[[Sizes], bool]
    ) -> tuple[list[Array], set[Choice]]:
        """Also returns the choices that the main graph may have taken. Raises OnnxRuntimeError for invalid inputs."""
        known = dict(sizes)

        def filled_with(fill: float) -> list[Array]:
            given = {**feeds, _FILL: np.array(fill)}
            for found in self._foresight.sizes(given):
                known.update(found)
                if not can_afford(known):
                    raise OnnxRuntimeError("the inputs ask for tensors that are too large to check")
            return self._reference.run(given)

        first = filled_with(_FILLS[0])
        results, watched = (
            first[: self._outputs],
            dict(zip(self._watched, first[self._outputs :], strict=True)),
        )
        if any(gap.evaluate(known) for gap in self._gaps if _is_known(gap, known)):
            raise OnnxRuntimeError("sizes that the data decide do not agree")
        if not all(_meets(watched[name], need, known) for name, need in self._needs):
            raise OnnxRuntimeError("an index is out of range, or a divisor is 0")
        # ONNX leaves such a cast's result open. The trial counts if the model discards it.
        is_open = self._casts_in_bodies or not all(watched[name].all() for name in self._held)
        if is_open and not all(_are_equal(results, filled_with(fill)) for fill in _FILLS[1:]):
            raise OnnxRuntimeError(
                "a result rests on a float that is cast to an integer type that cannot hold it"
            )
        sides = itertools.product(self._conditions.items(), (True, False))
        taken = {(node, side) for (node, name), side in sides if (watched[name] == side).any()}
        return results, taken | self._unwatched


def _name(node: ir.Node, place: int) -> str:
    return (value.name or "") if (value := node.inputs[place]) else ""


def _filled(cast: onnx.NodeProto, target: ir.DataType | None) -> list[onnx.NodeProto]:
    if target is None:
        return [cast]
    nodes = Nodes(f"{cast.output[0]}.open")

    def number(value: float) -> str:
        return nodes.scalar(TensorProto.DOUBLE, value)

    source = nodes.op("Cast", cast.input[0], to=TensorProto.DOUBLE)
    above = nodes.op("Greater", source, number(int(target.min) - 1.0))
    held = nodes.op(
        "And", above, nodes.op("Less", source, number(int(target.max) + 1.0)), into=f"{cast.output[0]}.held"
    )
    # Half of the range, so that adding a little to it does not overflow.
    fill = nodes.op("Max", nodes.op("Min", _FILL, number(int(target.max) // 2)), number(int(target.min) // 2))
    cast.input[0] = nodes.op("Where", held, source, fill)
    return [*nodes, cast]


def _meets(array: Array, need: Indices | Divisor, sizes: Sizes) -> bool:
    """Compiled code refuses some values that onnxruntime takes without a word."""
    if isinstance(need, Divisor):
        return bool(array.all())
    if not all(_is_known(end, sizes) for ends in need.ranges for end in ends):
        return True
    least, limit = np.array([[end.evaluate(sizes) for end in ends] for ends in need.ranges]).T
    array = array.reshape(-1)[:1] if need.only_first else array
    return bool(np.all(((array >= least) & (array < limit)) | (array == need.exempt)))


def _is_known(size: Expr, sizes: Sizes) -> bool:
    return all(symbol.name in sizes for symbol in size.symbols())


def _are_equal(results: Sequence[Array], others: Sequence[Array]) -> bool:
    return all(
        a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in zip(results, others, strict=False)
    )
