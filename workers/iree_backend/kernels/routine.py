"""A kernel as MLIR: its function, and how many workgroups run it."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from passes.shapes import Expr, Symbol
from workers.iree_backend.kernels.families.kernel import STACK_BYTES, Kernel
from workers.iree_backend.kernels.families.sliding import unravel
from workers.iree_backend.kernels.writing.evaluation import ELEMENTS, Frame
from workers.iree_backend.kernels.writing.views import Buffer
from workers.iree_backend.mlir.builder import AS_WRITTEN, POINTER, Code, Index, Pointer, Value

EXECUTABLE = "kernels"
NAME = "@KERNEL"
"""Stands for the kernel's name, so that equal kernels have equal text."""
MOST_WORKGROUPS = 1 << 30
_SMALL_SCRATCH_BYTES = 1 << 10
"""For the few numbers that a family keeps beside the blocks that it has sized."""
_BYTES = "memref<1xi8, strided<[1], offset: ?>>"


@dataclass(frozen=True)
class Routine:
    export: str
    function: str
    called: tuple[str, ...]


def routine(
    kernel: Kernel, operands: Sequence[Buffer], sizes: Sequence[Symbol], tied: Container[int] = ()
) -> Routine:
    """Its arguments are `operands`, `sizes`, the results at the `tied` places, and the kernel's other results."""
    counting, code = Code("index"), Code()
    indices = [f"%size{number}: index" for number in range(len(sizes))]
    for number, symbol in enumerate(sizes):
        counting.sizes[symbol.name] = Value(counting, f"%size{number}", "index")
        code.sizes[symbol.name] = code.convert("index_cast", Value(code, f"%size{number}", "index"), "i64")
    launched = counting.least(math.prod(_grid(counting, kernel)), MOST_WORKGROUPS)
    counts = ", ".join(counting.value(count, "index").name for count in (launched, 1, 1))

    results = sorted(enumerate(kernel.results), key=lambda pair: pair[0] not in tied)
    buffers = [*operands, *(result for _, result in results)]
    bindings = [f"%buffer{number}: !stream.binding" for number in range(len(buffers))]
    pointers = {
        buffer: Pointer(_address(code, f"%buffer{number}"), ELEMENTS[buffer.dtype], number < len(operands))
        for number, buffer in enumerate(buffers)
    }
    for workgroup in _workgroups(code, _grid(code, kernel)):
        kernel.write(Frame(code, pointers, workgroup))
    assert code.stack_bytes <= STACK_BYTES + _SMALL_SCRATCH_BYTES, "the kernel's scratch must fit the stack"
    arguments = ", ".join([*bindings[: len(operands)], *indices, *bindings[len(operands) :]])
    return Routine(
        f"stream.executable.export public {NAME} workgroups({', '.join(indices)}) -> (index, index, index) {{\n"
        f"{counting.text}\nstream.return {counts} : index, index, index\n}}",
        f"func.func {NAME}({arguments}) attributes {{{AS_WRITTEN}}} {{\n{code.text}\nreturn\n}}",
        tuple(code.functions.values()),
    )


def _grid(code: Code, kernel: Kernel) -> list[Index]:
    return [code.most(code.size(Expr.of(count)), 0) for count in kernel.grid()]


def _workgroups(code: Code, grid: Sequence[Index]) -> Iterator[tuple[Value, Value, Value]]:
    """The places in the grid that one of the runtime's workgroups takes.

    The runtime's third id has 16 bits and its count of workgroups 32, so the grid is laid along its first axis,
    and a workgroup takes several places of a grid that is longer than that can be.
    """
    own = code.convert("index_cast", code.emit("stream.dispatch.workgroup.id[0] : index", "index"), "i64")
    total = math.prod(grid)
    fits = isinstance(total, int) and total <= MOST_WORKGROUPS
    for number in [own] if fits else code.range(own, total, MOST_WORKGROUPS):
        places = [*reversed(unravel(number, grid[-2::-1])), 0, 0]
        x, y, z = (code.value(place, "i64") for place in places[:3])
        yield x, y, z


def executable(routines: Mapping[str, Routine]) -> str:
    """One for all of a shard's kernels, by their names: IREE spends a twentieth of a second on each executable."""
    exports = (each.export.replace(NAME, f"@{name}") for name, each in routines.items())
    functions = (each.function.replace(NAME, f"@{name}") for name, each in routines.items())
    called = dict.fromkeys(function for each in routines.values() for function in each.called)
    return "\n".join(
        [
            f"stream.executable private @{EXECUTABLE} {{",
            *exports,
            "builtin.module {",
            *called,
            *functions,
            "}\n}",
        ]
    )


def _address(code: Code, binding: str) -> Value:
    """IREE may place several tensors in one binding, and then gives each an offset."""
    memory = code.emit(
        f"stream.binding.subspan {binding}[{code.value(0, 'index').name}] : !stream.binding -> {_BYTES}", ""
    )
    parts = code.name()
    code.line(
        f"{parts}:4 = memref.extract_strided_metadata {memory.name} : {_BYTES} -> memref<i8>, index, index, index"
    )
    base = code.emit(f"memref.extract_aligned_pointer_as_index {parts}#0 : memref<i8> -> index", "index")
    address = code.convert("index_cast", base + Value(code, f"{parts}#1", "index"), "i64")
    address = code.opaque(address, "r")  # IREE vouches for an alignment that a caller's own cache may lack.
    return code.emit(f"llvm.inttoptr {address.name} : i64 to {POINTER}", POINTER)
