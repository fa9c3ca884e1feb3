"""Which of an outline's constants decide the code, which may be baked, and which are weights."""

import enum
import math
from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

from passes.graph.search import sources_first
from passes.ops import Trait, ops_with, record_named
from passes.shards.outline import FUNCTION_DOMAIN, Outline, OutlineBody, OutlineNode, Slot
from passes.shards.positions import LONGEST_SHAPE, is_quantised, may_decide

_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_ARITHMETIC = ops_with(Trait.SHAPE_ARITHMETIC | Trait.FILLS)
_KEEPS_A_SCALE = ops_with(Trait.KEEPS_ORDER) | {"Div", "Mul", "Reciprocal"}


class ConstantRole(enum.Enum):
    DECIDING = enum.auto()  # always baked
    SCALAR = enum.auto()  # baked if the uses agree on it
    WEIGHT = enum.auto()  # always a parameter


def roles_of(outline: Outline, shape_outputs: Iterable[str]) -> list[ConstantRole]:
    """One role for each slot. `shape_outputs` are the outputs whose values the boundary facts state."""
    flow = _Flow(outline)
    deciding, scales, places = flow.deciding(shape_outputs), flow.scales(), flow.places()

    def role(name: str, slot: Slot) -> ConstantRole:
        if name in deciding and may_decide(slot.dtype, slot.dims):
            return ConstantRole.DECIDING
        # No parameter file can hold a string, and an empty tensor has nothing to hold.
        if slot.dtype == ir.DataType.STRING or 0 in slot.dims:
            return ConstantRole.DECIDING
        if name in places and name not in scales:
            return ConstantRole.SCALAR
        return ConstantRole.WEIGHT if slot.dims or slot.is_scale or name in scales else ConstantRole.SCALAR

    return [role(name, slot) for name, slot in flow.slots.items()]


class _Flow:
    """Follows an outline's values, by name, back to its slots."""

    def __init__(self, outline: Outline) -> None:
        self.slots = {f"c{i}": slot for i, slot in enumerate(outline.slots)}
        self._steps = list(_flattened(outline, outline.steps, set()))
        self._makers: dict[str, list[OutlineNode]] = {}
        self._data_free = {"", *self.slots}
        for step in self._steps:
            for name in step.results:
                self._makers.setdefault(name, []).append(step)
            is_closed = step.op in _ARITHMETIC and self._data_free.issuperset(step.operands)
            if is_closed or record_named(step.op).has(Trait.MEASURES) or step.op == "Constant":
                self._data_free.update(step.results)

    def deciding(self, seeds: Iterable[str]) -> set[str]:
        indices = {name for name, slot in self.slots.items() if _is_index(slot)}
        roots = [
            *seeds,
            *(name for step in self._steps for name in _at(step, record_named(step.op).deciding)),
        ]
        found, measures = set(roots), set[str]()
        for step in self._steps:
            record, others = record_named(step.op), set(step.operands) - indices
            if record.has(Trait.MEASURES) or (
                record.has(Trait.SHAPE_ARITHMETIC) and others and others <= measures
            ):
                measures.update(step.results)
                found.update(indices.intersection(step.operands))
        for name in sources_first(roots, lambda name: self._operands(name, _ARITHMETIC)):
            # Where data flows in, as into a predicted length, the floats beside it are weights.
            found.update(
                each
                for each in self._operands(name, _ARITHMETIC)
                if name in self._data_free or each in indices
            )
            found.update(self._operands(name, ["Identity"]))
        return found

    def places(self) -> set[str]:
        """Single integers that are combined with sizes into an index, as exporters spell the -1 of `x[..., -1] = y`.

        They are scalars but for their rank. With other values in their place, the check would run another computation.
        """
        computing = _ARITHMETIC - {"Identity"}

        def parts(name: str) -> list[str]:
            return self._operands(name, computing) if name in self._data_free else []

        roots = (name for step in self._steps for name in _at(step, record_named(step.op).steering))
        found = {part for name in sources_first(roots, parts) for part in parts(name)}
        integers = (name for name, slot in self.slots.items() if slot.dtype == ir.DataType.INT64)
        return {name for name in integers if name in found and math.prod(self.slots[name].dims) == 1}

    def scales(self) -> set[str]:
        """The scales and zero points of quantised ops, and the constants that they are computed from."""
        quantised = [step.operands for step in self._steps if is_quantised(step.op) and step.operands]
        roots = (name for operands in quantised for name in operands[1:])
        behind = sources_first(roots, lambda name: self._operands(name, _KEEPS_A_SCALE))
        return {*(operands[0] for operands in quantised), *behind}

    def _operands(self, name: str, ops: Collection[str]) -> list[str]:
        """Of the steps that make this value with one of these ops."""
        return [each for step in self._makers.get(name, ()) if step.op in ops for each in step.operands]


def _at(step: OutlineNode, places: Iterable[int]) -> list[str]:
    return [step.operands[place] for place in places if place < len(step.operands)]


def _is_index(slot: Slot) -> bool:
    return slot.dtype in _INDEX_TYPES and len(slot.dims) <= 1 and math.prod(slot.dims) <= LONGEST_SHAPE


def _flattened(outline: Outline, steps: tuple[OutlineNode, ...], called: set[str]) -> Iterator[OutlineNode]:
    """Steps at every depth, with an Identity wherever a value passes into or out of a body or a call."""
    for step in steps:
        if step.op.startswith(f"{FUNCTION_DOMAIN}::f") and outline.functions:
            body = outline.functions[int(step.op.rpartition("f")[2])].body
            yield from _copies(step.operands, _input_names(body))
            if step.op not in called:
                called.add(step.op)
                yield from _flattened(outline, body.steps, called)
            yield from _copies([name for name, _ in body.outputs], step.results)
        for _, _, graphs in step.bodies:
            for body in graphs:
                if step.op == "Loop":  # Operand 0 is the trip count, and input 0 the iteration.
                    yield from _copies(step.operands[1:], _input_names(body)[1:])
                elif step.op == "Scan":
                    yield from _copies(step.operands, _input_names(body))
                yield from _flattened(outline, body.steps, called)
                if step.op == "If":
                    yield from _copies([name for name, _ in body.outputs], step.results)
        yield step


def _input_names(body: OutlineBody) -> list[str]:
    return [name for name, _ in body.inputs]


def _copies(sources: Iterable[str], targets: Iterable[str]) -> Iterator[OutlineNode]:
    return (OutlineNode("Identity", (a,), (b,)) for a, b in zip(sources, targets, strict=False) if a and b)
