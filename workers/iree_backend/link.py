"""Joins relocated pieces into one VM module. The work is a few lines of glue for each use."""

from collections.abc import Mapping, Sequence

from farm_runtime.bundle.calls import Call, Function, number_uses
from farm_runtime.bundle.parameters import parameter_key
from workers.iree_backend.vm_text import DEVICE, FENCE, FUNCTION_ATTRIBUTES, VIEW, awaiting
from workers.messages.results import Piece

__all__ = ["Call", "Function", "link_text"]

_GLUE_IMPORTS = {
    "hal.devices.get": f"(%index : i32) -> {DEVICE} attributes {{nosideeffects}}",
    "hal.fence.create": f"(%device : {DEVICE}, %flags : i64) -> {FENCE}",
    "hal.fence.join": f"(%flags : i64, %fences : {FENCE} ...) -> {FENCE} attributes {{nosideeffects}}",
    "hal.fence.await": f"(%millis : i32, %flags : i64, %fences : {FENCE} ...) -> i32 attributes {{vm.yield}}",
}


def link_text(pieces: Mapping[str, Piece], functions: Sequence[Function]) -> str:
    """A module that exports `functions`, and each piece alone under its prefix, as `(use, inputs...)`."""
    calls = [call for function in functions for call in function.calls]
    uses = number_uses(calls)
    imports = {name: f"vm.import private @{name}{signature}" for name, signature in _GLUE_IMPORTS.items()}
    parts = []
    for prefix, example in {call.piece: call for call in calls}.items():
        piece = pieces[prefix]
        imports |= piece.imports
        keys = "".join(parameter_key(use[index]) for use in uses[prefix] for index in piece.key_layout)
        parts += [piece.body, _lone_function(example)]
        parts += [f'vm.rodata private @{prefix}.keys "{keys}"'] if keys else []
    parts += [_function(function, uses) for function in functions]
    body = "\n".join([*(imports[name] for name in sorted(imports)), *parts, _initializer(uses)])
    return f"module attributes {{vm.toplevel}} {{\nvm.module public @module {{\n{body}\n}}\n}}\n"


def _initializer(uses: Mapping[str, Mapping[tuple[int, ...], int]]) -> str:
    lines = [
        f"%n{index} = vm.const.i32 {len(known)}\nvm.call @{prefix}.init(%n{index}) : (i32) -> ()"
        for index, (prefix, known) in enumerate(uses.items())
    ]
    return "\n".join(
        [f"vm.func private @__init() {FUNCTION_ATTRIBUTES} {{", *lines, "vm.return\n}\nvm.export @__init"]
    )


def _lone_function(example: Call) -> str:
    inputs = tuple(range(len(example.inputs)))
    outputs = tuple(range(len(inputs), len(inputs) + len(example.outputs)))
    call = Call(example.piece, (), inputs, outputs)
    return _exported(Function(example.piece, inputs, outputs, (call,)), ["%use: i32"], [], ["%use"])


def _function(function: Function, uses: Mapping[str, Mapping[tuple[int, ...], int]]) -> str:
    numbers = [uses[call.piece][call.parameters] for call in function.calls]
    constants = [f"%use{number} = vm.const.i32 {number}" for number in sorted(set(numbers))]
    return _exported(function, [], constants, [f"%use{number}" for number in numbers])


def _exported(function: Function, leading: list[str], constants: list[str], uses: list[str]) -> str:
    """Queues every call without waiting, so that the device never drains between two clusters."""
    arguments = ", ".join([*leading, *(f"%v{value}: {VIEW}" for value in function.inputs)])
    lines = [
        f"vm.func private @{function.name}({arguments}) -> ({_views(function.outputs)}) {FUNCTION_ATTRIBUTES} {{",
        "%flags = vm.const.i64 0\n%first = vm.const.i32 0",
        f"%device = vm.call @hal.devices.get(%first) : (i32) -> {DEVICE}",
        *constants,
    ]
    made_by: dict[int, int] = {}
    for index, (call, use) in enumerate(zip(function.calls, uses, strict=True)):
        # Code that reads none of its inputs signals without waiting, so the last fence alone is not enough.
        # It is awaited too, so that one cluster's memory is free before the next one's is taken.
        lines += [
            _joined(f"%wait{index}", {*(made_by.get(value, -1) for value in call.inputs), index - 1}),
            f"%done{index} = vm.call @hal.fence.create(%device, %flags) : ({DEVICE}, i64) -> {FENCE}",
            f"{_names(call.outputs)} = vm.call @{call.piece}.call("
            + ", ".join(filter(None, [use, _names(call.inputs), f"%wait{index}, %done{index}"]))
            + f") : ({', '.join(filter(None, ['i32', _views(call.inputs), FENCE, FENCE]))})"
            + f" -> ({_views(call.outputs)})",
        ]
        made_by |= dict.fromkeys(call.outputs, index)
    lines += [
        _joined("%all", {*(made_by.get(value, -1) for value in function.outputs), len(function.calls) - 1}),
        awaiting("%all"),
        f"vm.return {_names(function.outputs)} : {_views(function.outputs)}",
        f"}}\nvm.export @{function.name}",
    ]
    return "\n".join(lines)


def _joined(name: str, calls: set[int]) -> str:
    fences = ", ".join(f"%done{index}" for index in sorted(calls) if index >= 0)
    if not fences:
        return f"{name} = vm.const.ref.zero : {FENCE}"
    return f"{name} = vm.call.variadic @hal.fence.join(%flags, [{fences}]) : (i64, {FENCE} ...) -> {FENCE}"


def _names(values: Sequence[int]) -> str:
    return ", ".join(f"%v{value}" for value in values)


def _views(values: Sequence[int]) -> str:
    return ", ".join([VIEW] * len(values))
