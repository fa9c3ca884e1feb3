"""Lets all of a session's code share the weights that a shard packs when it is loaded.

A packing is a dispatch in the initialiser whose kernel is named `pack_KEY`, that reads only whole parameters
and is the only one to touch its result's allocation. Whoever writes such a kernel promises that equal names
give equal bytes for equal parameters. The allocation becomes a look-up, and on a hit the dispatch is empty.
"""

from collections.abc import Callable, Sequence

from iree.compiler import ir as mlir

from workers.iree_backend.link.piece import operations as ops
from workers.messages.results import PackedWeight

_PACKING = "pack_"
_KERNEL, _WORKGROUPS = 2, 3
"""Operands of a dispatch."""
_ONLY_HOLD = ("vm.global.store.ref", "hal.buffer.length")


def share_packed_weights(
    initialiser: mlir.Operation,
    prefix: str,
    kernel_name: Callable[[mlir.Value], str],
    parameters_of: Callable[[mlir.Operation], Sequence[int]],
) -> tuple[PackedWeight, ...]:
    """The nth of them is found by calling `PREFIX.packed(n, ...)`."""
    found: list[PackedWeight] = []
    for call in [call for name, call in ops.calls_in(initialiser) if name == ops.ALLOCA]:
        users = [op for op, _ in ops.readers(call.result) if (ops.callee(op) or op.name) not in _ONLY_HOLD]
        size = ops.constant(call.operands[ops.SIZE])
        if size is None or len(users) != 1 or ops.callee(dispatch := users[0]) != ops.DISPATCH:
            continue
        name = kernel_name(dispatch.operands[_KERNEL])
        read = [each for each in dispatch.operands if each.type == call.result.type and each != call.result]
        parameters = [_parameter(buffer, initialiser, parameters_of) for buffer in read]
        known = tuple(number for number in parameters if number is not None)
        if name.startswith(_PACKING) and len(known) == len(parameters):
            _look_up(call, dispatch, prefix, len(found))
            found.append(PackedWeight(packing=f"{size}:{name}", parameters=known))
    return tuple(found)


def _parameter(
    buffer: mlir.Value, initialiser: mlir.Operation, parameters_of: Callable[[mlir.Operation], Sequence[int]]
) -> int | None:
    op = ops.maker(buffer)
    if op is not None and op.name == "vm.global.load.ref":
        stores = [each for each in ops.children(initialiser) if each.name == "vm.global.store.ref"]
        own = [each for each in stores if each.attributes["global"] == op.attributes["global"]]
        op = ops.maker(own[0].operands[0]) if len(own) == 1 else None
    if op is None or op.name != "vm.list.get.ref":
        return None
    load, place = ops.maker(op.operands[0]), ops.constant(op.operands[1])
    if load is None or place is None or ops.callee(load) != "io_parameters.load":
        return None
    return parameters_of(load)[place]


def _look_up(call: mlir.Operation, dispatch: mlir.Operation, prefix: str, number: int) -> None:
    i32 = mlir.IntegerType.get_signless(32)
    given = [*list(call.operands)[: ops.SIGNAL + 1], call.operands[ops.SIZE]]
    with mlir.InsertionPoint(call):
        operands = [ops.new_integer(number, 32), *given]
        buffer, is_new = ops.new_call(f"{prefix}.packed", operands, [call.result.type, i32]).results
    call.result.replace_all_uses_with(buffer)
    call.erase()
    with mlir.InsertionPoint(dispatch):
        count = mlir.Operation.create("vm.mul.i32", [i32], [dispatch.operands[_WORKGROUPS], is_new])
    dispatch.operands[_WORKGROUPS] = count.result
