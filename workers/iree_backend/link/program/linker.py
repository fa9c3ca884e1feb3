"""Joins relocated pieces into one VM module. The work is a few lines of glue for each use."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from farm_runtime.bundle.calls import ADOPT, LOAD, PACKED_KEYS, Call, Function, number_uses, room_for
from farm_runtime.bundle.parameters import parameter_key
from farm_runtime.bundle.segments import Compound
from farm_runtime.bundle.target import Target
from workers.iree_backend.link.conventions import BUFFER, FENCE, I32, LIST, SESSION_PRESENT, VIEW, states_of
from workers.iree_backend.link.imports import IMPORTS
from workers.iree_backend.link.program import reports, routines, tensors
from workers.iree_backend.link.program.control import compound_function
from workers.iree_backend.link.program.cpu_check import REQUIRE_CPU, cpu_test
from workers.iree_backend.link.program.gate import UNGUARDED, CallGate
from workers.iree_backend.link.program.slots import assign_slots
from workers.iree_backend.link.writer import Register, VmWriter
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
    imports = {name: f"vm.import private @{name}{signature}" for name, signature in IMPORTS.items()}
    imports[SESSION_PRESENT] = f"vm.import private optional @{SESSION_PRESENT}()"
    parts = [*routines.support(), cpu_test(target), *reports.fault_telling(), reports.require_elements.text()]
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
    parts += [each.text(is_cpu=target is None or target.is_cpu) for each in tensors.ROUTINES]
    parts += [_keys(list(cells)), _load(uses), _adopt(uses), _initialiser(list(cells))]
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


# The functions that `farm_runtime.bundle.calls` describes, and an initialiser for any other host.


def _keys(packed_keys: Sequence[str]) -> str:
    w = VmWriter()
    w.give(w.data("farm.packed_keys", f'"{" ".join(packed_keys)} "'))
    return w.function(PACKED_KEYS, is_exported=True)


def _load(uses: Uses) -> str:
    w = VmWriter()
    cells, room = w.takes(LIST, BUFFER)
    w.store(routines.ROOM, room)
    w.store(routines.CELLS, cells)
    states = w.new_list(len(uses))
    for place, (prefix, known) in enumerate(uses.items()):
        (states[place],) = w.invoke(f"{prefix}.init", [w.typed(len(known), I32)], [LIST])
    w.give(states)
    return w.function(LOAD, is_exported=True)


def _adopt(uses: Uses) -> str:
    w = VmWriter()
    states, arena = w.takes(LIST, LIST)
    w.store(routines.ARENA, arena)
    for place, prefix in enumerate(uses):
        w.store(states_of(prefix), states.get(place, LIST))
    return w.function(ADOPT, is_exported=True)


def _initialiser(packed_keys: Sequence[str]) -> str:
    w = VmWriter()
    with w.when(w.has_session().equals(0)):
        w.invoke(REQUIRE_CPU, [])
        cells = w.new_list(len(packed_keys))
        with w.counting(len(packed_keys)) as number:
            cells[number] = w.new_list(0)
        (states,) = w.invoke(LOAD, [cells, w.call(routines.allocate, room_for(packed_keys))], [LIST])
        w.invoke(ADOPT, [states, w.new_list(0)])
    return w.function("__init", is_exported=True)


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
    w.arguments = [*w.takes(*[I32] * (None in uses)), *w.views(function.inputs)]
    device, signals = w.device(), list[Register]()
    made_by: dict[int, int] = {}
    reported: dict[int, Register] = {}

    def after(places: Iterable[int]) -> Register:
        fences = [signals[place] for place in sorted(set(places)) if place >= 0]
        return w.call("hal.fence.join", 0, fences) if fences else w.typed(None, FENCE)

    slots = assign_slots(function, pieces)
    for index, (call, use) in enumerate(zip(function.calls, uses, strict=True)):
        for view in w.views(call.inputs) if function.first + index in never_empty else ():
            w.run(reports.require_elements, view)
        # On a GPU, code that reads none of its inputs signals without waiting, so the last fence alone is not
        # enough. It is awaited too, so that one cluster's memory is free before the next one's is taken.
        wait = after([*(made_by.get(value, -1) for value in call.inputs), index - 1])
        w.store(reports.STEP, function.first + index)
        signals.append(w.call("hal.fence.create", device, 0))
        numbers = [w.typed(each, I32) for each in (w.arguments[0] if use is None else use, *slots[index])]
        operands = [*numbers, *w.views(call.inputs), wait, signals[-1]]
        piece = pieces[call.piece]
        further = [VIEW] * (piece.witnesses + bool(piece.complaints))
        results = w.invoke(f"{call.piece}.call", operands, [*w.views(call.outputs), *further])
        reported |= {index: results[-1]} if piece.complaints else {}
        made_by |= dict.fromkeys(call.outputs, index)
    w.wait_for(after([*(made_by.get(value, -1) for value in function.outputs), *reported, len(signals) - 1]))
    for index, report in reported.items():
        w.store(reports.STEP, function.first + index)
        w.invoke(f"{function.calls[index].piece}.read_report", [report])
    w.give(*w.views(function.outputs))
    return w.function(function.name, is_exported=True)
