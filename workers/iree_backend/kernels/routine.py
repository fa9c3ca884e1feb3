"""A kernel as MLIR: its function, and how many workgroups run it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from passes.shapes import Expr, Symbol
from workers.iree_backend.kernels.families.kernel import Kernel
from workers.iree_backend.kernels.writing.builder import AS_WRITTEN, POINTER, Code, Pointer, Value
from workers.iree_backend.kernels.writing.evaluation import ELEMENTS, Frame
from workers.iree_backend.kernels.writing.views import Buffer

EXECUTABLE = "kernels"
NAME = "@KERNEL"
"""Stands for the kernel's name, so that equal kernels have equal text."""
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
    grid = [counting.most(counting.size(Expr.of(count)), 0) for count in (*kernel.grid(), 1, 1)[:3]]
    counts = ", ".join(counting.value(count, "index").name for count in grid)

    results = sorted(enumerate(kernel.results), key=lambda pair: pair[0] not in tied)
    buffers = [*operands, *(result for _, result in results)]
    bindings = [f"%buffer{number}: !stream.binding" for number in range(len(buffers))]
    pointers = {
        buffer: Pointer(_address(code, f"%buffer{number}"), ELEMENTS[buffer.dtype], number < len(operands))
        for number, buffer in enumerate(buffers)
    }
    x, y, z = (code.emit(f"stream.dispatch.workgroup.id[{axis}] : index", "index") for axis in range(3))
    workgroup = (
        code.convert("index_cast", x, "i64"),
        code.convert("index_cast", y, "i64"),
        code.convert("index_cast", z, "i64"),
    )
    kernel.write(Frame(code, pointers, workgroup))
    arguments = ", ".join([*bindings[: len(operands)], *indices, *bindings[len(operands) :]])
    return Routine(
        f"stream.executable.export public {NAME} workgroups({', '.join(indices)}) -> (index, index, index) {{\n"
        f"{counting.text}\nstream.return {counts} : index, index, index\n}}",
        f"func.func {NAME}({arguments}) attributes {{{AS_WRITTEN}}} {{\n{code.text}\nreturn\n}}",
        tuple(code.functions.values()),
    )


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
