"""A kernel as MLIR: its function, and how many workgroups run it."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from passes.shapes import Expr, Symbol
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, CpuKernel
from workers.iree_backend.kernels.writing.code import AS_WRITTEN, KernelCode
from workers.iree_backend.kernels.writing.evaluation import Frame
from workers.iree_backend.kernels.writing.views import Buffer
from workers.iree_backend.mlir import dispatch
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.dispatch import BINDING, WORKGROUP
from workers.iree_backend.mlir.elements import ADDRESS, INDEX, INT64, stored
from workers.iree_backend.mlir.listing import assigned, signature
from workers.iree_backend.mlir.llvm import Pointer, hidden
from workers.iree_backend.mlir.sizes import Index, ceiling, greater, lesser, unravel
from workers.iree_backend.mlir.value import Value

EXECUTABLE = "kernels"
_NAME = "KERNEL"
"""Stands for the kernel's name, so that equal kernels have equal text."""
MOST_SHARES = 256
"""Of a grid: a few for each thread of the largest pool."""
_CLAIM = 8
"""A thread of the runtime takes so many workgroups at once, so two threads would split 24 of them 16 to 8."""
_SMALL_SCRATCH_BYTES = 1 << 10
"""For the few numbers that a family keeps beside the blocks that it has sized."""
_BYTES = "memref<1xi8, strided<[1], offset: ?>>"


@dataclass(frozen=True)
class Routine:
    export: str
    function: str
    called: tuple[str, ...]


def routine(
    kernel: CpuKernel, operands: Sequence[Buffer], sizes: Sequence[Symbol], tied: Container[int] = ()
) -> Routine:
    """Its arguments are `operands`, `sizes`, the results at the `tied` places, and the kernel's other results."""
    counting, code = Block(index=INDEX), KernelCode()
    indices = [(f"%size{number}", INDEX) for number in range(len(sizes))]
    for (name, _), symbol in zip(indices, sizes, strict=True):
        counting.sizes[symbol.name] = Value(counting, name, INDEX)
        code.sizes[symbol.name] = Value(code, name, INDEX).to(INT64)
    launched = counting.number(lesser(math.prod(_grid(counting, kernel)), MOST_SHARES) * _CLAIM)

    results = sorted(enumerate(kernel.results), key=lambda pair: pair[0] not in tied)
    buffers = [*operands, *(result for _, result in results)]
    bindings = [(f"%buffer{number}", BINDING) for number in range(len(buffers))]
    unchanging = set(operands) - set(kernel.successions().values())
    pointers = {
        buffer: Pointer(_address(code, f"%buffer{number}"), stored(buffer.dtype), buffer in unchanging)
        for number, buffer in enumerate(buffers)
    }
    for workgroup in _workgroups(code, _grid(code, kernel)):
        kernel.write(Frame(code, pointers, workgroup))
    assert code.stack_bytes <= STACK_BYTES + _SMALL_SCRATCH_BYTES, "the kernel's scratch must fit the stack"
    arguments = signature([*bindings[: len(operands)], *indices, *bindings[len(operands) :]])
    return Routine(
        dispatch.export(_NAME, indices, counting, str(launched)),
        f"func.func @{_NAME}({arguments}) attributes {{{AS_WRITTEN}}} {{\n{code.text}\nreturn\n}}",
        tuple(code.functions.values()),
    )


def _grid(block: Block, kernel: CpuKernel) -> list[Index]:
    return [greater(block.size(Expr.of(count)), 0) for count in kernel.grid()]


def _workgroups(code: KernelCode, grid: Sequence[Index]) -> Iterator[tuple[Value, Value, Value]]:
    """The places in the grid that one of the runtime's workgroups takes.

    Only the first workgroup of a claim takes any, so a thread that is free gets one share of the grid. The claims
    alternate between the grid's halves: two threads then each go on with what lies in their own cache.
    """
    turn, half, within = unravel(Value(code, code.add(WORKGROUP), INDEX).to(INT64), [2, _CLAIM])
    total = math.prod(grid)
    shares = lesser(total, MOST_SHARES)
    share = half * ceiling(shares, 2) + turn
    with code.when(code.number(within).equals(0)):
        is_one = isinstance(total, int) and total <= MOST_SHARES
        for number in (
            [share] if is_one else code.range(share * total // shares, (share + 1) * total // shares)
        ):
            places = [*reversed(unravel(number, grid[-2::-1])), 0, 0]
            x, y, z = map(code.number, places[:3])
            yield x, y, z


def executable(routines: Mapping[str, Routine]) -> str:
    """One for all of a shard's kernels, by their names: IREE spends a twentieth of a second on each executable."""
    exports = (each.export.replace(_NAME, name) for name, each in routines.items())
    functions = (each.function.replace(_NAME, name) for name, each in routines.items())
    called = dict.fromkeys(function for each in routines.values() for function in each.called)
    return dispatch.executable(EXECUTABLE, exports, [*called, *functions])


def _address(code: KernelCode, binding: str) -> Value:
    """IREE may place several tensors in one binding, and then gives each an offset."""
    memory = code.add(f"stream.binding.subspan {binding}[{code.constant(0, INDEX)}] : {BINDING} -> {_BYTES}")
    base, offset, *_ = parts = [code.name() for _ in range(4)]
    metadata = f"memref.extract_strided_metadata {memory} : {_BYTES} -> memref<i8>, index, index, index"
    code.line(assigned(parts, metadata))
    start = Value(
        code, code.add(f"memref.extract_aligned_pointer_as_index {base} : memref<i8> -> index"), INDEX
    )
    # IREE vouches for an alignment that a caller's own cache may lack.
    address = hidden((start + Value(code, offset, INDEX)).to(INT64), "r")
    return address.made(f"llvm.inttoptr {address} : i64 to {ADDRESS}", ADDRESS)
