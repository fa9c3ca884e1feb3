"""Joins relocated pieces into one VM module. The work is a few lines of glue for each use."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from farm_runtime.bundle.calls import ADOPT, LOAD, PACKED_KEYS, Call, Function, number_uses, room_for
from farm_runtime.bundle.parameters import parameter_key
from farm_runtime.bundle.segments import Compound
from farm_runtime.bundle.target import Target
from workers.iree_backend.link.conventions import (
    BUFFER,
    DEVICE,
    FENCE,
    FUNCTION_ATTRIBUTES,
    LIST,
    SESSION_PRESENT,
    VIEW,
    awaiting,
)
from workers.iree_backend.link.program import reports
from workers.iree_backend.link.program.control import compound_function
from workers.iree_backend.link.program.cpu_check import REQUIRE_CPU, cpu_test
from workers.iree_backend.link.program.gate import UNGUARDED, CallGate
from workers.iree_backend.link.program.imports import IMPORTS
from workers.iree_backend.link.program.routines import SUPPORT
from workers.iree_backend.link.program.slots import assign_slots
from workers.iree_backend.link.program.tensors import tensor_routines
from workers.iree_backend.link.program.writer import VmWriter, views
from workers.messages.results import Piece

Uses = Mapping[str, Mapping[tuple[int, ...], int]]


def link_text(
    pieces: Mapping[str, Piece],
    functions: Sequence[Function],
    compounds: Sequence[Compound] = (),
    *,
    target: Target | None = None,
    gate: CallGate | None = None,
) -> str:
    """A module that exports `functions`, the `compounds` that call them, and each piece alone.

    A piece goes by its prefix, and takes `(use, inputs...)`. With no `target`, it runs on any CPU untested.
    The `gate` stands in front of `main`.
    """
    calls = [call for function in functions for call in function.calls]
    uses = number_uses(calls)
    imports, parts = dict(IMPORTS), [SUPPORT, cpu_test(target), reports.ROUTINES]
    cells: dict[str, int] = {}
    for prefix, example in {call.piece: call for call in calls}.items():
        piece = pieces[prefix]
        imports |= piece.imports
        parts += [piece.body, _lone_function(example, pieces), *_tables(piece, list(uses[prefix]), cells)]
        parts += [reports.report_reader(piece)] if piece.complaints else []
    if gate:
        functions = [replace(each, name=UNGUARDED) if each.name == "main" else each for each in functions]
        compounds = [
            replace(each, function=UNGUARDED) if each.function == "main" else each for each in compounds
        ]
        parts.append(gate.text())
    for function in functions:
        numbers = [uses[call.piece][call.parameters] for call in function.calls]
        parts.append(_exported(function, pieces, numbers, gate.never_empty if gate else ()))
    parts += [compound_function(each, gate.bodies if gate else ()) for each in compounds]
    parts += [tensor_routines(is_cpu=target is None or target.is_cpu)]
    parts += [_loading(uses, list(cells))]
    body = "\n".join([*(imports[name] for name in sorted(imports)), *parts])
    return f"module attributes {{vm.toplevel}} {{\nvm.module public @module {{\n{body}\n}}\n}}\n"


def _tables(piece: Piece, uses: Sequence[tuple[int, ...]], cells: dict[str, int]) -> list[str]:
    """Each use's parameter keys and cells. Adds to `cells`, which numbers the packed weights by their keys."""
    keys = "".join(parameter_key(use[index]) for use in uses for index in piece.key_layout)
    numbers = [
        cells.setdefault(",".join([each.packing, *(str(use[n]) for n in each.parameters)]), len(cells))
        for use in uses
        for each in piece.packed
    ]
    tables = [f'vm.rodata private @{piece.prefix}.keys "{keys}"'] if keys else []
    if numbers:
        tables.append(
            f"vm.rodata private @{piece.prefix}.cells dense<{numbers}> : vector<{len(numbers)}xi32>"
        )
    return tables


def _loading(uses: Uses, packed_keys: Sequence[str]) -> str:
    """The functions that `farm_runtime.bundle.calls` describes, and an initialiser for any other host."""
    loads = "".join(
        f"""
  %n{index} = vm.const.i32 {len(known)}
  %i{index} = vm.const.i32 {index}
  %s{index} = vm.call @{prefix}.init(%n{index}) : (i32) -> {LIST}
  vm.list.set.ref %states, %i{index}, %s{index} : ({LIST}, i32, {LIST})"""
        for index, (prefix, known) in enumerate(uses.items())
    )
    adoptions = "".join(
        f"""
  %i{index} = vm.const.i32 {index}
  %s{index} = vm.list.get.ref %states, %i{index} : ({LIST}, i32) -> {LIST}
  vm.global.store.ref %s{index}, @{prefix}.states : {LIST}"""
        for index, prefix in enumerate(uses)
    )
    return f"""
vm.rodata private @farm.packed_keys "{" ".join(packed_keys)} "
vm.func private @{PACKED_KEYS}() -> !vm.buffer {{
  %keys = vm.const.ref.rodata @farm.packed_keys : !vm.buffer
  vm.return %keys : !vm.buffer
}}
vm.func private @{LOAD}(%cells: {LIST}, %room: {BUFFER}) -> {LIST} {FUNCTION_ATTRIBUTES} {{
  vm.global.store.ref %room, @farm.room : {BUFFER}
  vm.global.store.ref %cells, @farm.cells : {LIST}
  %count = vm.const.i32 {len(uses)}
  %states = vm.list.alloc %count : (i32) -> {LIST}
  vm.list.resize %states, %count : ({LIST}, i32){loads}
  vm.return %states : {LIST}
}}
vm.func private @{ADOPT}(%states: {LIST}, %arena: {LIST}) {FUNCTION_ATTRIBUTES} {{
  vm.global.store.ref %arena, @farm.arena : {LIST}{adoptions}
  vm.return
}}
vm.func private @__init() {FUNCTION_ATTRIBUTES} {{
  %zero = vm.const.i32 0
  %one = vm.const.i32 1
  %count = vm.const.i32 {len(packed_keys)}
  %has_session = vm.import.resolved @{SESSION_PRESENT} : i32
  vm.cond_br %has_session, ^done, ^alone
^alone:
  vm.call @{REQUIRE_CPU}() : () -> ()
  %cells = vm.list.alloc %count : (i32) -> {LIST}
  vm.list.resize %cells, %count : ({LIST}, i32)
  vm.br ^next(%zero : i32)
^next(%number: i32):
  %more = vm.cmp.lt.i32.s %number, %count : i32
  vm.cond_br %more, ^add, ^load
^add:
  %cell = vm.list.alloc %one : (i32) -> {LIST}
  vm.list.set.ref %cells, %number, %cell : ({LIST}, i32, {LIST})
  %following = vm.add.i32 %number, %one : i32
  vm.br ^next(%following : i32)
^load:
  %size = vm.const.i64 {room_for(packed_keys)}
  %room = vm.call @farm.allocate(%size) : (i64) -> {BUFFER}
  %states = vm.call @{LOAD}(%cells, %room) : ({LIST}, {BUFFER}) -> {LIST}
  %arena = vm.list.alloc %one : (i32) -> {LIST}
  vm.call @{ADOPT}(%states, %arena) : ({LIST}, {LIST}) -> ()
  vm.br ^done
^done:
  vm.return
}}
""" + "\n".join(f"vm.export @{name}" for name in (PACKED_KEYS, LOAD, ADOPT, "__init"))


def _lone_function(example: Call, pieces: Mapping[str, Piece]) -> str:
    inputs = tuple(range(len(example.inputs)))
    outputs = tuple(range(len(inputs), len(inputs) + len(example.outputs)))
    function = Function(example.piece, inputs, outputs, (Call(example.piece, (), inputs, outputs),))
    return _exported(function, pieces, [None], ())


def _exported(
    function: Function, pieces: Mapping[str, Piece], uses: Sequence[int | None], never_empty: Container[int]
) -> str:
    """Queues every call without waiting, so that the device never drains between two clusters.

    Where a use is None, the function takes its number as its first argument.
    """
    w = VmWriter()
    w.line("%flags = vm.const.i64 0")
    device = w.call("hal.devices.get", [(w.i32(0), "i32")], DEVICE)
    made_by: dict[int, int] = {}
    reporting = [index for index, call in enumerate(function.calls) if pieces[call.piece].complaints]
    for index, (call, use, slots) in enumerate(
        zip(function.calls, uses, assign_slots(function, pieces), strict=True)
    ):
        for view in views(call.inputs) if function.first + index in never_empty else ():
            w.run("farm.require_elements", [view])
        # On a GPU, code that reads none of its inputs signals without waiting, so the last fence alone is not
        # enough. It is awaited too, so that one cluster's memory is free before the next one's is taken.
        earlier = {*(made_by.get(value, -1) for value in call.inputs), index - 1}
        w.verbatim(_joined(f"%wait{index}", earlier), reports.noting_step(w.i64(function.first + index)))
        w.run("hal.fence.create", [(device, DEVICE), ("%flags", "i64")], [(f"%done{index}", FENCE)])
        numbers = [("%use" if use is None else w.i32(use), "i32"), *((w.i32(slot), "i32") for slot in slots)]
        w.run(
            f"{call.piece}.call",
            [*numbers, *views(call.inputs), (f"%wait{index}", FENCE), (f"%done{index}", FENCE)],
            [*views(call.outputs), *[(f"%report{index}", VIEW)] * bool(pieces[call.piece].complaints)],
        )
        made_by |= dict.fromkeys(call.outputs, index)
    last = {*(made_by.get(value, -1) for value in function.outputs), *reporting, len(function.calls) - 1}
    w.verbatim(_joined("%all", last), awaiting("%all"))
    for index in reporting:
        w.verbatim(reports.noting_step(w.i64(function.first + index)))
        w.run(f"{function.calls[index].piece}.read_report", [(f"%report{index}", VIEW)])
    w.give(views(function.outputs))
    arguments = [*[("%use", "i32")] * (None in uses), *views(function.inputs)]
    return (
        f"{w.function(function.name, arguments, [VIEW] * len(function.outputs))}\nvm.export @{function.name}"
    )


def _joined(name: str, calls: set[int]) -> str:
    fences = ", ".join(f"%done{index}" for index in sorted(calls) if index >= 0)
    if not fences:
        return f"{name} = vm.const.ref.zero : {FENCE}"
    return f"{name} = vm.call.variadic @hal.fence.join(%flags, [{fences}]) : (i64, {FENCE} ...) -> {FENCE}"
