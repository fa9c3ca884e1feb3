"""Rewrites a compiled shard's VM module so that one copy of its code serves any number of uses.

IREE keeps a module's weights and command buffers in globals, which `__init` fills. The rewritten code has

    PREFIX.init(uses)                             runs `__init` for each use, and files the globals away
    PREFIX.call(use, inputs..., wait, signal)     puts that use's globals back, then runs `main$async`

and reads each use's parameter keys from `PREFIX.keys`, which the linker supplies.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir as mlir

from farm_runtime.bundle.parameters import KEY_LENGTH, parameter_index
from workers.iree_backend.vm_text import FUNCTION_ATTRIBUTES, VIEW, awaiting
from workers.messages.results import Kernel, Piece

_KEY_DATA_OPERAND = {"io_parameters.load": 9, "io_parameters.gather": 7}
_ALLOCATION_SIZE_OPERAND = 7
_TOUCHES_MEMORY = (
    "hal.buffer.load",
    "hal.buffer.store",
    "hal.buffer.subspan",
    "hal.device.queue.copy",
    "hal.device.queue.execute",
    "hal.device.queue.fill",
    "hal.device.queue.update",
)
"""Until the cluster before it has run, a cluster's inputs have no memory yet, and these calls need it."""
_STATE = "!vm.list<?>"


@dataclass(frozen=True)
class _Global:
    name: str
    kind: str
    type: str


class ShardModule:
    """The output of `--compile-to=vm` for one shard."""

    def __init__(self, bytecode: bytes) -> None:
        self._context = mlir.Context()
        self._context.enable_multithreading(False)
        self._top = mlir.Module.parse(bytecode, self._context)
        self._module = self._top.body.operations[0].operation
        self._symbols = {_name(op): op for op in _children(self._module) if "sym_name" in op.attributes}
        self._calls = {
            name: list(_calls_in(op)) for name, op in self._symbols.items() if op.name == "vm.func"
        }

    def allocated_bytes(self) -> int | None:
        sizes = [
            _constant(call.operands[_ALLOCATION_SIZE_OPERAND])
            for callee, call in self._calls_of_main()
            if callee == "hal.device.queue.alloca"
        ]
        return None if None in sizes else sum(filter(None, sizes))

    def kernels(self) -> tuple[Kernel, ...]:
        found: dict[Kernel, None] = {}
        for callee, call in self._calls_of_main():
            if callee == "hal.command_buffer.dispatch":
                counts = [_constant(count) for count in list(call.operands)[3:6]]
                workgroups = None if None in counts else math.prod(filter(None, counts))
                found[Kernel(name=self._kernel_name(call.operands[2]), workgroups=workgroups)] = None
        return tuple(found)

    def relocated(self, prefix: str) -> Piece:
        """Consumes the module."""
        main_type = mlir.FunctionType(self._symbols["main$async"].attributes["function_type"].value)
        waits_first = any(callee in _TOUCHES_MEMORY for callee, _ in self._calls_of_main())
        with self._context, mlir.Location.unknown():
            key_layout, key_readers = self._read_keys_per_use(prefix)
            loaders = self._load_executables_once(prefix)
            self._drop_entry_points()
            imports = {n: _printed(op) for n, op in self._symbols.items() if op.name == "vm.import"}
            own = {name: op for name, op in self._symbols.items() if name not in imports}
            _rename(own, prefix)
            variables = [_as_variable(op) for op in own.values() if op.name.startswith("vm.global.")]
            body = [
                *map(_printed, own.values()),
                *key_readers,
                *loaders,
                _init_function(prefix, variables, has_init="__init" in own),
                _call_function(prefix, variables, main_type, waits_first=waits_first),
            ]
        return Piece(prefix=prefix, body="\n".join(body), imports=imports, key_layout=tuple(key_layout))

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

    def _read_keys_per_use(self, prefix: str) -> tuple[list[int], list[str]]:
        loads = [
            (call, _KEY_DATA_OPERAND[callee])
            for calls in self._calls.values()
            for callee, call in calls
            if callee.startswith("io_parameters.")
        ]
        layout: list[int] = []
        for call, operand in loads:
            keys = re.findall(r'"(\w+)"', str(self._rodata_of(call.operands[operand]).attributes["value"]))
            if not keys:
                raise ValueError(f"no parameter keys in {call}")
            with mlir.InsertionPoint(call):
                span = [_i64(count * KEY_LENGTH) for count in (len(layout), len(keys))]
                callee = {"callee": mlir.FlatSymbolRefAttr.get(f"{prefix}.read_keys")}
                buffer = [call.operands[operand].type]
                call.operands[operand] = mlir.Operation.create("vm.call", buffer, span, callee).result
            layout += map(parameter_index, keys)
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
        for op in _children(self._module):
            if op.name == "vm.export":
                op.erase()
        self._symbols.pop("main").erase()
        if "__deinit" in self._symbols:
            raise ValueError("the module has a finaliser, which the linker would not run")


def _children(op: mlir.Operation) -> list[mlir.Operation]:
    return [child.operation for block in op.regions[0].blocks for child in block.operations]


def _name(op: mlir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def _calls_in(function: mlir.Operation) -> Iterator[tuple[str, mlir.Operation]]:
    for op in _children(function):
        if op.name.startswith("vm.call"):
            yield op.attributes["callee"].value, op


def _constant(value: mlir.Value) -> int | None:
    op = value.owner
    if isinstance(op, mlir.Block) or not op.name.startswith("vm.const.i"):
        return None
    return 0 if op.name.endswith(".zero") else int(op.attributes["value"].value)


def _i64(number: int) -> mlir.Value:
    i64 = mlir.IntegerType.get_signless(64)
    return mlir.Operation.create(
        "vm.const.i64", [i64], attributes={"value": mlir.IntegerAttr.get(i64, number)}
    ).result


def _printed(op: mlir.Operation) -> str:
    return str(op.get_asm(use_local_scope=True, assume_verified=True))


def _rename(symbols: dict[str, mlir.Operation], prefix: str) -> None:
    """One walk for all symbols: MLIR's own renaming walks the module once for each."""
    for name, symbol in symbols.items():
        symbol.attributes["sym_name"] = mlir.StringAttr.get(f"{prefix}_{name}")
        for op in _children(symbol) if symbol.name == "vm.func" else ():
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
    executable = "!vm.ref<!hal.executable>"
    names = [f"%a{index}" for index in range(len(types))]
    return f"""
vm.global.ref private mutable @{name}.loaded : {executable}
vm.func private @{name}({", ".join(map("{}: {}".format, names, types))}) -> {executable} {{
  %known = vm.global.load.ref @{name}.loaded : {executable}
  %is_known = vm.cmp.nz.ref %known : {executable}
  vm.cond_br %is_known, ^known, ^new
^known:
  vm.return %known : {executable}
^new:
  %new = vm.call @hal.executable.create({", ".join(names)}) : ({", ".join(types)}) -> {executable}
  vm.global.store.ref %new, @{name}.loaded : {executable}
  vm.return %new : {executable}
}}"""


def _init_function(prefix: str, variables: list[_Global], *, has_init: bool) -> str:
    saves = "".join(
        f"""
  %i{index} = vm.const.i32 {index}
  %g{index} = vm.global.load.{variable.kind} @{variable.name} : {variable.type}
  vm.list.set.{variable.kind} %state, %i{index}, %g{index} : ({_STATE}, i32, {variable.type})"""
        for index, variable in enumerate(variables)
    )
    return f"""
vm.global.i32 private mutable @{prefix}.use : i32
vm.global.ref private mutable @{prefix}.states : {_STATE}
vm.func private @{prefix}.init(%uses: i32) {FUNCTION_ATTRIBUTES} {{
  %zero = vm.const.i32 0
  %one = vm.const.i32 1
  %size = vm.const.i32 {len(variables)}
  %states = vm.list.alloc %uses : (i32) -> {_STATE}
  vm.list.resize %states, %uses : ({_STATE}, i32)
  vm.global.store.ref %states, @{prefix}.states : {_STATE}
  vm.br ^next(%zero : i32)
^next(%use: i32):
  vm.global.store.i32 %use, @{prefix}.use : i32
  {f"vm.call @{prefix}___init() : () -> ()" if has_init else ""}
  %state = vm.list.alloc %size : (i32) -> {_STATE}
  vm.list.resize %state, %size : ({_STATE}, i32){saves}
  vm.list.set.ref %states, %use, %state : ({_STATE}, i32, {_STATE})
  %following = vm.add.i32 %use, %one : i32
  %more = vm.cmp.lt.i32.s %following, %uses : i32
  vm.cond_br %more, ^next(%following : i32), ^done
^done:
  vm.return
}}"""


def _call_function(
    prefix: str, variables: list[_Global], main: mlir.FunctionType, *, waits_first: bool
) -> str:
    restores = "".join(
        f"""
  %i{index} = vm.const.i32 {index}
  %g{index} = vm.list.get.{variable.kind} %state, %i{index} : ({_STATE}, i32) -> {variable.type}
  vm.global.store.{variable.kind} %g{index}, @{variable.name} : {variable.type}"""
        for index, variable in enumerate(variables)
    )
    types = [str(argument) for argument in main.inputs]
    names = [f"%a{index}" for index in range(len(types))]
    results = ", ".join(f"%r{index}" for index in range(len(main.results)))
    result_types = ", ".join([VIEW] * len(main.results))
    arguments = ", ".join(map("{}: {}".format, names, types))
    return f"""
vm.func private @{prefix}.call(%use: i32, {arguments}) -> ({result_types}) {FUNCTION_ATTRIBUTES} {{
  {awaiting(names[-2]) if waits_first else ""}
  %states = vm.global.load.ref @{prefix}.states : {_STATE}
  %state = vm.list.get.ref %states, %use : ({_STATE}, i32) -> {_STATE}{restores}
  {results} = vm.call @{prefix}_main$async({", ".join(names)}) : ({", ".join(types)}) -> ({result_types})
  vm.return {results} : {result_types}
}}"""
