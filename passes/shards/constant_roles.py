"""Which of an outline's constants decide the code, which may be baked, and which are weights."""

import enum
import math
from collections.abc import Iterable, Iterator

import onnx_ir as ir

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
    steps = list(_flattened(outline, outline.steps, set()))
    slots = {f"c{i}": slot for i, slot in enumerate(outline.slots)}
    sources: dict[str, list[OutlineNode]] = {}
    for step in steps:
        for name in step.results:
            sources.setdefault(name, []).append(step)
    deciding = _deciding(steps, sources, slots, shape_outputs)
    scales, places = _scales(steps, sources), _places(steps, sources, slots)

    def role(name: str, slot: Slot) -> ConstantRole:
        if name in deciding and may_decide(slot.dtype, slot.dims):
            return ConstantRole.DECIDING
        # No parameter file can hold a string, and an empty tensor has nothing to hold.
        if slot.dtype == ir.DataType.STRING or 0 in slot.dims:
            return ConstantRole.DECIDING
        if name in places and name not in scales:
            return ConstantRole.SCALAR
        return ConstantRole.WEIGHT if slot.dims or slot.is_scale or name in scales else ConstantRole.SCALAR

    return [role(name, slot) for name, slot in slots.items()]


def _deciding(
    steps: list[OutlineNode],
    sources: dict[str, list[OutlineNode]],
    slots: dict[str, Slot],
    seeds: Iterable[str],
) -> set[str]:
    indices = {name for name, slot in slots.items() if _is_index(slot)}
    found: set[str] = set()
    data_free = _data_free(steps, slots)
    measures: set[str] = set()
    for step in steps:
        record, others = record_named(step.op), set(step.operands) - indices
        if record.has(Trait.MEASURES) or (
            record.has(Trait.SHAPE_ARITHMETIC) and others and others <= measures
        ):
            measures.update(step.results)
            found.update(indices.intersection(step.operands))

    pending = [*seeds]
    for step in steps:
        pending += [step.operands[i] for i in record_named(step.op).deciding if i < len(step.operands)]
    seen = set(pending)
    found.update(pending)
    while pending:
        name = pending.pop()
        for step in sources.get(name, ()):
            if step.op not in _ARITHMETIC:
                continue
            # Where data flows in, as into a predicted length, the floats beside it are weights.
            is_closed = name in data_free or step.op == "Identity"
            found.update(operand for operand in step.operands if is_closed or operand in indices)
            pending += [operand for operand in step.operands if operand not in seen]
            seen.update(step.operands)
    return found


def _data_free(steps: list[OutlineNode], slots: dict[str, Slot]) -> set[str]:
    found = {"", *slots}
    for step in steps:
        is_closed = step.op in _ARITHMETIC and found.issuperset(step.operands)
        if is_closed or record_named(step.op).has(Trait.MEASURES) or step.op == "Constant":
            found.update(step.results)
    return found


def _places(
    steps: list[OutlineNode], sources: dict[str, list[OutlineNode]], slots: dict[str, Slot]
) -> set[str]:
    """Single integers that are combined with sizes into an index, as exporters spell the -1 of `x[..., -1] = y`.

    They are scalars but for their rank. With other values in their place, the check would run another computation.
    """
    data_free, found = _data_free(steps, slots), set[str]()
    pending = [
        step.operands[i] for step in steps for i in record_named(step.op).steering if i < len(step.operands)
    ]
    while pending:
        name = pending.pop()
        for step in sources.get(name, ()) if name in data_free else ():
            if step.op in _ARITHMETIC and step.op != "Identity":
                pending += [operand for operand in step.operands if operand not in found]
                found.update(step.operands)
    return {
        n
        for n in found & slots.keys()
        if slots[n].dtype == ir.DataType.INT64 and math.prod(slots[n].dims) == 1
    }


def _is_index(slot: Slot) -> bool:
    return slot.dtype in _INDEX_TYPES and len(slot.dims) <= 1 and math.prod(slot.dims) <= LONGEST_SHAPE


def _scales(steps: list[OutlineNode], sources: dict[str, list[OutlineNode]]) -> set[str]:
    """The scales and zero points of quantised ops, and the constants that they are computed from."""
    found = {step.operands[0] for step in steps if is_quantised(step.op) and step.operands}
    pending = [name for step in steps if is_quantised(step.op) for name in step.operands[1:]]
    seen = set(pending)
    while pending:
        for step in sources.get(pending.pop(), ()):
            if step.op in _KEEPS_A_SCALE:
                pending += [operand for operand in step.operands if operand not in seen]
                seen.update(step.operands)
    return found | seen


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
