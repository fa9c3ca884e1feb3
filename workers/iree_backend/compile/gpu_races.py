"""Keeps the threads of a GPU's kernel from reading what another thread has yet to write.

IREE's plainest pipelines divide each op of a kernel among the threads, and put no barrier between the ops. For Vulkan
the threads get the leading loops, which is right if a tensor that two ops share lies along the same ones in both. For
CUDA and HIP each op is divided in its own way, or run whole by every thread.
"""

import re

from iree.compiler import ir as mlir

from workers.iree_backend.link.piece.operations import children, maker, nested

_FOR_VULKAN, _FOR_OTHERS = "pipeline<BaseDistribute>", "pipeline<Distribute>"
_GENERIC, _FILL = "linalg.generic", "linalg.fill"

_Loops = list[int]
"""Those of an op that the threads are to divide among them, outermost first."""


def mend_races(kernel: mlir.Operation) -> None:
    """Reorders the ops' loops so that each element stays with one thread. Failing that, one thread does all."""
    if "translation_info" not in kernel.attributes:
        return
    plan = str(kernel.attributes["translation_info"])
    if _FOR_VULKAN not in plan and _FOR_OTHERS not in plan:
        return
    ops = [op for op in children(kernel) if op.name.startswith(("linalg.", "iree_linalg_ext."))]
    if _FOR_VULKAN in plan and (divided := _divided_loops(ops)):
        for op, loops in divided.items():
            _move_outermost(op, loops)
    elif len(ops) > 1:
        alone = re.sub(r"workgroup_size = \[[^]]*]", "workgroup_size = [1, 1, 1]", plan)
        kernel.attributes["translation_info"] = mlir.Attribute.parse(alone)


def _divided_loops(ops: list[mlir.Operation]) -> dict[mlir.Operation, _Loops] | None:
    """They follow from those of the op that IREE tiles by. None if no order of loops suits every op."""
    roots = [op for op in ops if "lowering_config" in op.attributes]
    if len(roots) != 1 or any(op.name not in (_GENERIC, _FILL) for op in ops) or _share_a_view(ops):
        return None
    (root,) = roots
    # Only a reduction shares its result: with the op that gives the starting values.
    parallel = _parallel_loops(root)
    in_result = [loop for loop in _loops_along(root, len(root.operands) - 1) if loop in parallel]
    divided = {root: in_result if len(parallel) < _maps(root)[0].n_dims else parallel}
    waiting = [root]
    while waiting:
        op = waiting.pop()
        for place, other, other_place in _meetings(op, ops):
            own, theirs = _loops_along(op, place), _loops_along(other, other_place)
            met = (theirs[own.index(loop)] for loop in divided[op] if loop in own)
            loops = [loop for loop in met if loop is not None and loop in _parallel_loops(other)]
            waiting += [] if other in divided else [other]
            if len(set(loops)) < len(parallel) or divided.setdefault(other, loops) != loops:
                return None
    can_move = all(op.name == _GENERIC or loops == list(range(len(loops))) for op, loops in divided.items())
    return divided if can_move and len(divided) == len(ops) else None


def _meetings(op: mlir.Operation, ops: list[mlir.Operation]) -> list[tuple[int, mlir.Operation, int]]:
    """Where one op reads the other's result: the tensor's place in `op`, the other op, and its place there."""

    def tensors(each: mlir.Operation) -> list[tuple[int, mlir.Value]]:
        """A result lies as the operand that it starts from."""
        first = len(each.operands) - len(each.results)
        return [*enumerate(each.operands), *enumerate(each.results, first)]

    return [
        (place, other, other_place)
        for place, tensor in tensors(op)
        for other in ops
        for other_place, same in tensors(other)
        if other != op and same == tensor and maker(tensor) in (op, other)
    ]


def _share_a_view(ops: list[mlir.Operation]) -> bool:
    """Whether one reads another's result through a slice or a reshape."""

    def leads_to_op(value: mlir.Value) -> bool:
        made = maker(value)
        return made is not None and (made in ops or any(map(leads_to_op, made.operands)))

    return any(maker(value) not in ops and leads_to_op(value) for op in ops for value in op.operands)


def _maps(op: mlir.Operation) -> list[mlir.AffineMap]:
    if op.name == _FILL:
        return [mlir.AffineMap.get_identity(op.result.type.rank)] * 2
    return [each.value for each in op.attributes["indexing_maps"]]


def _loops_along(op: mlir.Operation, place: int) -> list[int | None]:
    """For each axis of an operand. None where it is not just one loop."""
    return [
        each.position if isinstance(each, mlir.AffineDimExpr) else None for each in _maps(op)[place].results
    ]


def _parallel_loops(op: mlir.Operation) -> _Loops:
    kinds = op.attributes["iterator_types"] if op.name == _GENERIC else ["parallel"] * op.result.type.rank
    return [loop for loop, kind in enumerate(kinds) if "parallel" in str(kind)]


def _move_outermost(op: mlir.Operation, loops: _Loops) -> None:
    if loops == list(range(len(loops))):
        return
    kinds = list(op.attributes["iterator_types"])
    order = [*loops, *(loop for loop in range(len(kinds)) if loop not in loops)]
    renaming = mlir.AffineMap.get_permutation([order.index(loop) for loop in range(len(order))])
    maps = (
        mlir.AffineMap.get(len(order), 0, [axis.compose(renaming) for axis in each.results])
        for each in _maps(op)
    )
    op.attributes["indexing_maps"] = mlir.ArrayAttr.get(list(map(mlir.AffineMapAttr.get, maps)))
    op.attributes["iterator_types"] = mlir.ArrayAttr.get([kinds[loop] for loop in order])
    for index in nested(op, "linalg.index"):
        loop = index.attributes["dim"]
        index.attributes["dim"] = mlir.IntegerAttr.get(loop.type, order.index(loop.value))
