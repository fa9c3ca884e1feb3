"""Makes a CPU shard take its memory from an arena that outlives the call.

IREE's code asks the device's queue for memory on each call, and gives it back. That costs page faults and
three more trips through the queue. Here each request takes a slot of the arena at once. The memory may be
written as soon as the cluster before has finished, because clusters run strictly one after another.
"""

from iree.compiler import ir as mlir

from workers.iree_backend.link.conventions import SUCCESSOR, WITNESS_MARK, scratch_slot
from workers.iree_backend.link.piece import operations as ops
from workers.iree_backend.link.piece.operations import ALLOCA, DEALLOCA, SIGNAL, WAIT

Homes = tuple[int | None, ...]

_NEW_FENCE, _ALLOCATE = "hal.fence.create", "hal.allocator.allocate"
_SAME_MEMORY = ("hal.buffer_view.create", "hal.buffer_view.buffer", "hal.buffer.subspan")


def move_into_arena(main: mlir.Operation, prefix: str) -> Homes | None:
    """Returns where each result lies, as `Piece.homes`. With None, `main` is too tangled and is left as it was.

    The allocation n of the results takes its slot from the global `PREFIX.slotN`.
    """
    allocations = [call for name, call in ops.calls_in(main) if name == ALLOCA]
    returns = [op for op in ops.children(main) if op.name == "vm.return"]
    done = main.regions[0].blocks[0].arguments[-1]
    if len(returns) != 1 or _may_loop(main) or not all(map(_has_own_fence, allocations)):
        return None
    if not ops.readers(done) or not all(_signals(*reader) for reader in ops.readers(done)):
        return None
    roots = [_root(result) for result in returns[0].operands]
    inputs = list(main.regions[0].blocks[0].arguments)
    kept = [call for call in allocations if call.result in roots]
    places: dict[mlir.Value, int] = {value: ~number for number, value in enumerate(inputs)}
    places |= {call.result: number for number, call in enumerate(kept)}
    if not all(root in places or _is_outside(root) for root in roots):
        return None
    homes = tuple(places.get(root) for root in roots)

    scratch = [call for call in allocations if call not in kept]
    for call in [call for name, call in ops.calls_in(main) if name == DEALLOCA]:
        _drop_release(call, done)
    for number, call in enumerate(kept):
        with mlir.InsertionPoint(call):
            name = {"global": mlir.FlatSymbolRefAttr.get(f"{prefix}.slot{number}")}
            slot = mlir.Operation.create("vm.global.load.i32", [mlir.IntegerType.get_signless(32)], [], name)
        _take(call, slot.result)
    for number, call in enumerate(scratch):
        with mlir.InsertionPoint(call):
            place = ops.new_integer(scratch_slot(number), 32)
        _take(call, place)
    # The kernel that writes a witness also writes scratch, and so waits for its turn. No later cluster reads it.
    for number, call in enumerate(witness_allocations(main), len(scratch)):
        with mlir.InsertionPoint(call):
            given = [ops.new_integer(scratch_slot(number), 32), inputs[-2], call.operands[-1]]
            buffer, _ = ops.new_call("farm.take", given, [call.result.type, done.type]).results
        call.result.replace_all_uses_with(buffer)
        call.erase()
    # The next cluster reuses the memory of all earlier ones, even if this one reads none of their results.
    for last, _ in ops.readers(done):
        with mlir.InsertionPoint(last):
            last.operands[WAIT] = ops.new_call("farm.in_turn", [last.operands[WAIT]], [done.type]).result
    return homes


def witness_allocations(main: mlir.Operation) -> list[mlir.Operation]:
    return [
        call for name, call in ops.calls_in(main) if name == _ALLOCATE and WITNESS_MARK in str(call.location)
    ]


def _may_loop(function: mlir.Operation) -> bool:
    """Every cycle has a branch that goes backwards."""
    earlier = set()
    for block in function.regions[0].blocks:
        earlier.add(block)
        if not earlier.isdisjoint(block.operations[len(block.operations) - 1].successors):
            return True
    return False


def _has_own_fence(call: mlir.Operation) -> bool:
    made = ops.maker(call.operands[SIGNAL])
    return made is not None and ops.callee(made) == _NEW_FENCE and made.block == call.block


def _signals(op: mlir.Operation, place: int) -> bool:
    return place == SIGNAL and ops.callee(op).startswith("hal.device.queue.")


def _root(value: mlir.Value) -> mlir.Value:
    while (op := ops.maker(value)) is not None and ops.callee(op) in _SAME_MEMORY:
        value = op.operands[0]
    return value


def _is_outside(value: mlir.Value) -> bool:
    """A weight, a decoder's cache, a witness, or the report of the guards."""
    op = ops.maker(value)
    return op is not None and (op.name == "vm.global.load.ref" or ops.callee(op) in (SUCCESSOR, _ALLOCATE))


def _take(call: mlir.Operation, slot: mlir.Value) -> None:
    fence = call.operands[SIGNAL]
    given = [call.operands[WAIT], call.operands[ops.SIZE]]
    with mlir.InsertionPoint(call):
        buffer, ready = ops.new_call("farm.take", [slot, *given], [call.result.type, fence.type]).results
    call.result.replace_all_uses_with(buffer)
    call.erase()
    fence.replace_all_uses_with(ready)
    fence.owner.erase()


def _drop_release(call: mlir.Operation, done: mlir.Value) -> None:
    """Whoever waited for the release now waits for the work before it."""
    wait, signal = call.operands[WAIT], call.operands[SIGNAL]
    others = [reader for reader in ops.readers(wait) if reader[0] != call]
    is_only_link = len(others) == 1 and _signals(*others[0]) and ops.callee(others[0][0]) != ALLOCA
    made = ops.maker(wait)
    if signal == done and is_only_link and made is not None and made.block == call.block:
        others[0][0].operands[SIGNAL] = done
        call.erase()
        made.erase()
        return
    with mlir.InsertionPoint(call):
        ops.new_call("farm.pass_on", list(call.operands)[: SIGNAL + 1], [])
    call.erase()
