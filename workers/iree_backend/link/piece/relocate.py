"""Rewrites a compiled shard's VM module so that one copy of its code serves any number of uses.

IREE keeps a module's weights and command buffers in globals, which `__init` fills. The rewritten code has

    PREFIX.init(uses)                                   runs `__init` for each use, and returns their globals
    PREFIX.call(use, slots..., inputs..., wait, signal)  puts that use's globals back, then runs `main$async`

The linker supplies each use's parameter keys and packed weights, and the arena's slots for the results.
"""

import math
import re
from dataclasses import dataclass

from iree.compiler import ir as mlir

from farm_runtime.bundle.parameters import KEY_LENGTH, parameter_index
from workers.iree_backend.link.conventions import (
    EXECUTABLE,
    FENCE,
    FUNCTION_ATTRIBUTES,
    LIST,
    VIEW,
    allocation_count,
    awaiting,
)
from workers.iree_backend.link.piece import operations as ops
from workers.iree_backend.link.piece.arena import move_into_arena
from workers.iree_backend.link.piece.packed_weights import share_packed_weights
from workers.iree_backend.link.piece.successions import allow_successions
from workers.iree_backend.link.routines import packed_finder
from workers.iree_backend.mlir.contexts import new_context
from workers.iree_backend.mlir.locations import nodes_at
from workers.messages.results import CompiledKernel, Piece

_KEY_DATA_OPERAND = {"io_parameters.load": 9, "io_parameters.gather": 7}
_DEVICE_QUERY, _CPU_DEVICES = '"hal.device.id"', '"local*"'
"""How a module looks for its device. Code that needs none can be treated as a CPU's."""
_READS_ON_HOST = ("hal.buffer.load", "hal.buffer.store")
_TOUCHES_MEMORY = (
    *_READS_ON_HOST,
    "hal.buffer.subspan",
    "hal.device.queue.copy",
    "hal.device.queue.execute",
    "hal.device.queue.fill",
    "hal.device.queue.update",
)
"""On a GPU, a cluster's inputs have no memory until the cluster before it has run, and these calls need it."""


@dataclass(frozen=True)
class _Global:
    name: str
    kind: str
    type: str


class ShardModule:
    """The output of `--compile-to=vm` for one shard."""

    def __init__(self, bytecode: bytes) -> None:
        self._context = new_context()
        self._top = mlir.Module.parse(bytecode, self._context)
        self._module = self._top.body.operations[0].operation
        self._symbols = {_name(op): op for op in ops.children(self._module) if "sym_name" in op.attributes}
        self._calls = {
            name: list(ops.calls_in(op)) for name, op in self._symbols.items() if op.name == "vm.func"
        }

    def allocated_bytes(self) -> int | None:
        sizes = [
            ops.constant(call.operands[ops.SIZE])
            for callee, call in self._calls_of_main()
            if callee == ops.ALLOCA
        ]
        return None if None in sizes else sum(filter(None, sizes))

    def kernels(self) -> tuple[CompiledKernel, ...]:
        found: dict[tuple[str, int | None], set[int]] = {}
        for callee, call in self._calls_of_main():
            if callee == ops.DISPATCH:
                counts = [ops.constant(count) for count in list(call.operands)[3:6]]
                workgroups = None if None in counts else math.prod(filter(None, counts))
                name = self._kernel_name(call.operands[2])
                found.setdefault((name, workgroups), set()).update(nodes_at(str(call.location)))
        return tuple(
            CompiledKernel(name=name, workgroups=count, nodes=tuple(sorted(nodes)))
            for (name, count), nodes in found.items()
        )

    def relocated(self, prefix: str) -> Piece:
        """Consumes the module."""
        main = self._symbols["main$async"]
        main_type = mlir.FunctionType(main.attributes["function_type"].value)
        callees = {callee for callee, _ in self._calls_of_main()}
        is_cpu = self._is_for_cpu()
        with self._context, mlir.Location.unknown():
            initialiser = self._symbols.get("__init") if is_cpu else None
            packed = (
                ()
                if initialiser is None
                else share_packed_weights(initialiser, prefix, self._kernel_name, self._parameters_of)
            )
            key_layout, key_readers = self._read_keys_per_use(prefix)
            loaders = self._load_executables_once(prefix)
            successions = allow_successions(main, prefix)
            homes = move_into_arena(main, prefix) if is_cpu else None
            self._drop_entry_points()
            imports = {n: _printed(op) for n, op in self._symbols.items() if op.name == "vm.import"}
            own = {name: op for name, op in self._symbols.items() if name not in imports}
            _rename(own, prefix)
            variables = [_as_variable(op) for op in own.values() if op.name.startswith("vm.global.")]
            printed = list(map(_printed, own.values()))
        piece = Piece(
            prefix=prefix, body="", imports=imports, key_layout=tuple(key_layout), packed=packed, homes=homes
        )
        # Among code that uses the arena, code that does not runs alone, so that neither need know of the other.
        runs_alone = is_cpu and homes is None
        waits_first = runs_alone or not callees.isdisjoint(_READS_ON_HOST if is_cpu else _TOUCHES_MEMORY)
        body = [
            *printed,
            *key_readers,
            *loaders,
            *successions,
            *([packed_finder(prefix, len(packed))] if packed else []),
            _init_function(prefix, variables, has_init="__init" in own),
            _call_function(piece, variables, main_type, waits_first=waits_first, waits_last=runs_alone),
        ]
        return piece.model_copy(update={"body": "\n".join(body)})

    def _is_for_cpu(self) -> bool:
        sought = [
            str(op.attributes["value"]) for name, op in self._symbols.items() if name.startswith("_utf8_")
        ]
        return _CPU_DEVICES in sought or _DEVICE_QUERY not in sought

    def _calls_of_main(self) -> list[tuple[str, mlir.Operation]]:
        return [
            call for name, calls in self._calls.items() if name not in ("__init", "main") for call in calls
        ]

    def _kernel_name(self, function_id: mlir.Value) -> str:
        lookup = function_id.owner
        if isinstance(lookup, mlir.Block) or len(lookup.operands) != 2:
            return "unknown"
        return str(self._rodata_of(lookup.operands[1]).attributes["value"].value).removeprefix("main$async_")

    def _rodata_of(self, buffer: mlir.Value) -> mlir.Operation:
        return self._symbols[buffer.owner.attributes["rodata"].value]

    def _parameters_of(self, load: mlir.Operation) -> list[int]:
        data = self._rodata_of(load.operands[_KEY_DATA_OPERAND[ops.callee(load)]])
        if not (keys := re.findall(r'"(\w+)"', str(data.attributes["value"]))):
            raise ValueError(f"no parameter keys in {load}")
        return list(map(parameter_index, keys))

    def _read_keys_per_use(self, prefix: str) -> tuple[list[int], list[str]]:
        layout: list[int] = []
        for callee, call in (each for calls in self._calls.values() for each in calls):
            if callee.startswith("io_parameters."):
                parameters, operand = self._parameters_of(call), _KEY_DATA_OPERAND[callee]
                with mlir.InsertionPoint(call):
                    span = [
                        ops.new_integer(count * KEY_LENGTH, 64) for count in (len(layout), len(parameters))
                    ]
                    keys = ops.new_call(f"{prefix}.read_keys", span, [call.operands[operand].type])
                call.operands[operand] = keys.result
                layout += parameters
        return layout, [_key_reader(prefix, len(layout) * KEY_LENGTH)] if layout else []

    def _load_executables_once(self, prefix: str) -> list[str]:
        """All uses share one loaded copy of the machine code, which also keeps it hot in the CPU's caches."""
        creations = [
            call for callee, call in self._calls.get("__init", []) if callee == "hal.executable.create"
        ]
        loaders = []
        for index, call in enumerate(creations):
            name = f"{prefix}.executable{index}"
            call.attributes["callee"] = mlir.FlatSymbolRefAttr.get(name)
            loaders.append(_executable_loader(name, [str(operand.type) for operand in call.operands]))
        return loaders

    def _drop_entry_points(self) -> None:
        for op in ops.children(self._module):
            if op.name == "vm.export":
                op.erase()
        self._symbols.pop("main").erase()
        if "__deinit" in self._symbols:
            raise ValueError("the module has a finaliser, which the linker would not run")


def _name(op: mlir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def _printed(op: mlir.Operation) -> str:
    return str(op.get_asm(use_local_scope=True, assume_verified=True))


def _rename(symbols: dict[str, mlir.Operation], prefix: str) -> None:
    """One walk for all symbols: MLIR's own renaming walks the module once for each."""
    for name, symbol in symbols.items():
        symbol.attributes["sym_name"] = mlir.StringAttr.get(f"{prefix}_{name}")
        for op in ops.children(symbol) if symbol.name == "vm.func" else ():
            for attribute in list(op.attributes):
                held = op.attributes[attribute]
                if isinstance(held, mlir.FlatSymbolRefAttr) and held.value in symbols:
                    op.attributes[attribute] = mlir.FlatSymbolRefAttr.get(f"{prefix}_{held.value}")


def _as_variable(op: mlir.Operation) -> _Global:
    op.attributes["is_mutable"] = mlir.UnitAttr.get()
    return _Global(_name(op), op.name.removeprefix("vm.global."), str(op.attributes["type"].value))


def _key_reader(prefix: str, stride: int) -> str:
    return f"""
vm.func private @{prefix}.read_keys(%start: i64, %length: i64) -> !vm.buffer {{
  %keys = vm.const.ref.rodata @{prefix}.keys : !vm.buffer
  %use32 = vm.global.load.i32 @{prefix}.use : i32
  %use = vm.ext.i32.i64.u %use32 : i32 -> i64
  %stride = vm.const.i64 {stride}
  %base = vm.mul.i64 %use, %stride : i64
  %offset = vm.add.i64 %base, %start : i64
  %alignment = vm.const.i32 8
  %part = vm.buffer.clone %keys, %offset, %length, %alignment : !vm.buffer -> !vm.buffer
  vm.return %part : !vm.buffer
}}"""


def _executable_loader(name: str, types: list[str]) -> str:
    names = [f"%a{index}" for index in range(len(types))]
    return f"""
vm.global.ref private mutable @{name}.loaded : {EXECUTABLE}
vm.func private @{name}({", ".join(map("{}: {}".format, names, types))}) -> {EXECUTABLE} {{
  %known = vm.global.load.ref @{name}.loaded : {EXECUTABLE}
  %is_known = vm.cmp.nz.ref %known : {EXECUTABLE}
  vm.cond_br %is_known, ^known, ^new
^known:
  vm.return %known : {EXECUTABLE}
^new:
  %new = vm.call @hal.executable.create({", ".join(names)}) : ({", ".join(types)}) -> {EXECUTABLE}
  vm.global.store.ref %new, @{name}.loaded : {EXECUTABLE}
  vm.return %new : {EXECUTABLE}
}}"""


def _init_function(prefix: str, variables: list[_Global], *, has_init: bool) -> str:
    saves = "".join(
        f"""
  %i{index} = vm.const.i32 {index}
  %g{index} = vm.global.load.{variable.kind} @{variable.name} : {variable.type}
  vm.list.set.{variable.kind} %state, %i{index}, %g{index} : ({LIST}, i32, {variable.type})"""
        for index, variable in enumerate(variables)
    )
    return f"""
vm.global.i32 private mutable @{prefix}.use : i32
vm.global.ref private mutable @{prefix}.states : {LIST}
vm.func private @{prefix}.init(%uses: i32) -> {LIST} {FUNCTION_ATTRIBUTES} {{
  %zero = vm.const.i32 0
  %one = vm.const.i32 1
  %size = vm.const.i32 {len(variables)}
  %states = vm.list.alloc %uses : (i32) -> {LIST}
  vm.list.resize %states, %uses : ({LIST}, i32)
  vm.br ^next(%zero : i32)
^next(%use: i32):
  vm.global.store.i32 %use, @{prefix}.use : i32
  {f"vm.call @{prefix}___init() : () -> ()" if has_init else ""}
  %state = vm.list.alloc %size : (i32) -> {LIST}
  vm.list.resize %state, %size : ({LIST}, i32){saves}
  vm.list.set.ref %states, %use, %state : ({LIST}, i32, {LIST})
  %following = vm.add.i32 %use, %one : i32
  %more = vm.cmp.lt.i32.s %following, %uses : i32
  vm.cond_br %more, ^next(%following : i32), ^done
^done:
  vm.return %states : {LIST}
}}"""


def _call_function(
    piece: Piece, variables: list[_Global], main: mlir.FunctionType, *, waits_first: bool, waits_last: bool
) -> str:
    prefix, slots = piece.prefix, range(allocation_count(piece))
    restores = "".join(
        f"""
  %i{index} = vm.const.i32 {index}
  %g{index} = vm.list.get.{variable.kind} %state, %i{index} : ({LIST}, i32) -> {variable.type}
  vm.global.store.{variable.kind} %g{index}, @{variable.name} : {variable.type}"""
        for index, variable in enumerate(variables)
    )
    types = [str(argument) for argument in main.inputs]
    names = [f"%a{index}" for index in range(len(types))]
    results = ", ".join(f"%r{index}" for index in range(len(main.results)))
    result_types = ", ".join([VIEW] * len(main.results))
    arguments = ", ".join([*(f"%slot{n}: i32" for n in slots), *map("{}: {}".format, names, types)])
    slot_globals = "".join(f"\nvm.global.i32 private mutable @{prefix}.slot{n} : i32" for n in slots)
    slot_stores = "".join(f"\n  vm.global.store.i32 %slot{n}, @{prefix}.slot{n} : i32" for n in slots)
    return f"""{slot_globals}
vm.func private @{prefix}.call(%use: i32, {arguments}) -> ({result_types}) {FUNCTION_ATTRIBUTES} {{
  {awaiting(names[-2]) if waits_first else ""}
  vm.global.store.ref {names[-2]}, @farm.turn : {FENCE}{slot_stores}
  %states = vm.global.load.ref @{prefix}.states : {LIST}
  %state = vm.list.get.ref %states, %use : ({LIST}, i32) -> {LIST}{restores}
  {results} = vm.call @{prefix}_main$async({", ".join(names)}) : ({", ".join(types)}) -> ({result_types})
  {awaiting(names[-1]) if waits_last else ""}
  vm.return {results} : {result_types}
}}"""
