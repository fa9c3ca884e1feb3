"""Reads and makes operations, mostly of IREE's VM dialect, through MLIR's generic bindings."""

from collections.abc import Iterator, Sequence

from iree.compiler import ir as mlir

WAIT, SIGNAL = 2, 3
"""The places of the fences among the operands of every `hal.device.queue` call."""
ALLOCA, DEALLOCA = "hal.device.queue.alloca", "hal.device.queue.dealloca"
SIZE = 7
"""An operand of ALLOCA."""
DISPATCH = "hal.command_buffer.dispatch"


def children(op: mlir.Operation) -> list[mlir.Operation]:
    return [child.operation for block in op.regions[0].blocks for child in block.operations]


def nested(op: mlir.Operation, name: str = "") -> Iterator[mlir.Operation]:
    """At any depth, and all of them if no name is given."""
    for child in (each.operation for region in op.regions for block in region for each in block):
        if name in ("", child.name):
            yield child
        yield from nested(child, name)


def calls_in(function: mlir.Operation) -> Iterator[tuple[str, mlir.Operation]]:
    return ((name, op) for op in children(function) if (name := callee(op)))


def callee(op: mlir.Operation | None) -> str:
    """Empty for what is no call."""
    return str(op.attributes["callee"].value) if op is not None and op.name.startswith("vm.call") else ""


def maker(value: mlir.Value) -> mlir.Operation | None:
    """None for a block's argument."""
    return None if isinstance(value.owner, mlir.Block) else value.owner.operation


def readers(value: mlir.Value) -> list[tuple[mlir.Operation, int]]:
    """Each operation that needs it, and the operand's place."""
    uses = [(use.owner.operation, use.operand_number) for use in value.uses]
    return [(op, place) for op, place in uses if op.name != "vm.discard.refs"]


def constant(value: mlir.Value) -> int | None:
    op = maker(value)
    if op is None or not op.name.startswith("vm.const.i"):
        return None
    return 0 if op.name.endswith(".zero") else int(op.attributes["value"].value)


def new_integer(number: int, bits: int) -> mlir.Value:
    kind = mlir.IntegerType.get_signless(bits)
    value = {"value": mlir.IntegerAttr.get(kind, number)}
    return mlir.Operation.create(f"vm.const.i{bits}", [kind], attributes=value).result


def new_call(name: str, operands: Sequence[mlir.Value], results: Sequence[mlir.Type]) -> mlir.Operation:
    target = {"callee": mlir.FlatSymbolRefAttr.get(name)}
    return mlir.Operation.create("vm.call", list(results), list(operands), target)
