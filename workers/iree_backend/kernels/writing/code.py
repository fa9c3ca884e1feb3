"""The block that a kernel is written in. It adds a stack, loops over vectors, and functions that kernels share."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from types import MethodType

from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.elements import ADDRESS, INT64, Element, bytes_of, type_of
from workers.iree_backend.mlir.listing import names_of, signature, types_of
from workers.iree_backend.mlir.llvm import Pointer
from workers.iree_backend.mlir.sizes import Index, leftover
from workers.iree_backend.mlir.value import Value, typed
from workers.iree_backend.mlir.vectors import Span, first_lanes

AS_WRITTEN = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
"""IREE only lowers a function with this attribute to LLVM, with no code generation of its own."""


class KernelCode(Block):
    def __init__(self) -> None:
        super().__init__()
        self.stack_bytes = 0
        self.functions: dict[str, str] = {}
        """Those that it calls, by name."""

    def scratch(self, element: Element, count: int) -> Pointer:
        """Memory on the stack, which holds anything at first."""
        self.stack_bytes += count * bytes_of(element)
        settings = f"alignment = 64 : i64, elem_type = {type_of(element)}"
        name = self.at_entry(
            f'"llvm.alloca"({self.constant(count, INT64)}) <{{{settings}}}> : (i64) -> {ADDRESS}'
        )
        return Pointer(Value(self, name, ADDRESS), element)

    def fill(self, start: Pointer, count: Index, vector: Value) -> None:
        """In whole vectors, of which the last may reach past `count`."""
        for at in self.range(0, count, vector.lanes):
            (start + at).store(vector)

    def spans(
        self,
        start: Index,
        count: Index,
        lanes: int,
        carried: list[Value] | None = None,
        ragged: int | None = None,
    ) -> Iterator[Span]:
        """Covers `count` elements with vectors. The body is written twice if the last one may be short.

        `ragged` is `count % lanes` wherever that is not 0, if the caller knows it. That vector needs no mask.
        """
        ragged = count % lanes if isinstance(count, int) else ragged
        whole = count if ragged == 0 else count - leftover(count, lanes)
        for at in self.range(0, whole, lanes, carried):
            yield Span(start + at, lanes)
        for at in self.range(whole, count, lanes, carried) if ragged != 0 else ():
            if ragged is None:
                mask = first_lanes(self.number(count - at), lanes)
                yield Span(start + at, lanes, mask)
            else:
                yield Span(start + at, ragged)

    def call(self, write: Callable[..., None], *arguments: Pointer | Index) -> None:
        """Calls `write` with a new block and these arguments, to write a function, and then calls that.

        `write` is a method of a frozen record that holds all that the function depends on. All kernels of a shard
        that call equal functions share one copy, which is written and compiled once.
        """
        assert isinstance(write, MethodType)
        pointees = tuple(each.element if isinstance(each, Pointer) else None for each in arguments)
        name, text = _shared_function(write.__func__, write.__self__, pointees)
        self.functions[name] = text
        given = typed(
            *(each.address if isinstance(each, Pointer) else self.number(each) for each in arguments)
        )
        self.line(f"func.call @{name}({names_of(given)}) : ({types_of(given)}) -> ()")


@functools.lru_cache
def _shared_function(
    write: Callable[..., None], record: object, pointees: tuple[Element | None, ...]
) -> tuple[str, str]:
    """Its name and its text. `pointees` has what each argument points to, or None for an integer."""
    code = KernelCode()
    own = [Value(code, code.name(), ADDRESS if pointee else INT64) for pointee in pointees]
    write(
        record,
        code,
        *(Pointer(v, pointee) if pointee else v for v, pointee in zip(own, pointees, strict=True)),
    )
    text = f"({signature(typed(*own))}) attributes {{no_inline, {AS_WRITTEN}}} {{\n{code.text}\nreturn\n}}"
    name = f"shared_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return name, f"func.func private @{name}{text}"
