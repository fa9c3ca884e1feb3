"""Numbers a variant's values and constants, in the order in which its plan first names them."""

import onnx_ir as ir

from farm_runtime.bundle.step import ProgramStep
from passes.graph.edges import constant_of
from workers.messages.results import Narrowing
from workers.planning.cutting.placed import PlacedStep
from workers.planning.loading.constants import Weight
from workers.planning.merging.gains import gains_of
from workers.planning.plan import Constant


class Numbering:
    def __init__(self) -> None:
        self.values: dict[ir.Value, int] = {}
        self.constants: list[Constant] = []
        self.shards: dict[str, bytes] = {}
        self._parameters: dict[tuple[ir.Value, int | None, ir.Value | None], int] = {}

    def number(self, value: ir.Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def parameter(self, value: ir.Value, axis: int | None = None, gains: ir.Value | None = None) -> int:
        """With an `axis`, it is narrowed."""
        if (value, axis, gains) not in self._parameters:
            self._parameters[value, axis, gains] = len(self.constants)
            narrowing = {"narrowed_axis": axis, "gains": gains and _constant(gains)}
            self.constants.append(_constant(value).model_copy(update=narrowing) if axis else _constant(value))
        return self._parameters[value, axis, gains]

    def step(self, placed: PlacedStep) -> ProgramStep:
        use, part = placed.use, placed.part
        narrowing = placed.code.narrowing if placed.code else Narrowing()
        gains: dict[int, ir.Value | None] = {}
        for each in narrowing.witnesses:
            product = use.nodes[int(each.nodes[0].removeprefix("n"))]
            gains |= dict.fromkeys(each.own_weights, gains_of(product, each.depth))
        self.shards[use.shard.digest] = use.shard.graph
        return ProgramStep(
            shard=use.shard.digest,
            piece=placed.code.piece.prefix if placed.code else "" if part else None,
            inputs=tuple(map(self.number, use.inputs)),
            parameters=tuple(
                self.parameter(value, narrowing.weights.get(n), gains.get(n))
                for n, value in enumerate(use.parameters)
            ),
            outputs=tuple(map(self.number, use.outputs)),
            handles_empty=part is None or part.outcome.handles_empty,
        )


def _constant(value: ir.Value) -> Constant:
    tensor = constant_of(value) if value.const_value is None else value.const_value
    assert tensor is not None
    constant = Constant(name=value.name or "", dtype=int(tensor.dtype), shape=tuple(tensor.shape.numpy()))
    if isinstance(tensor, Weight):
        return constant.model_copy(update={"weight": tensor.number, "name": ""})
    is_text = tensor.dtype == ir.DataType.STRING
    data = ir.serde.serialize_tensor(tensor).SerializeToString() if is_text else tensor.tobytes()
    return constant.model_copy(update={"data": bytes(data)})
