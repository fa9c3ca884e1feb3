"""Rewrites a compiled shard's VM module so that one copy of its code serves any number of uses.

IREE keeps a module's weights and command buffers in globals, which `__init` fills. The rewritten code has

    PREFIX.init(uses)                                   runs `__init` for each use, and returns their globals
    PREFIX.call(use, slots..., inputs..., wait, signal)  puts that use's globals back, then runs `main$async`

The linker supplies each use's parameter keys and packed weights, and the arena's slots for the results.
"""

import math
import re

from iree.compiler import ir as mlir

from farm_runtime.bundle.parameters import KEY_LENGTH, parameter_index
from workers.iree_backend.link.conventions import Global
from workers.iree_backend.link.piece import operations as ops
from workers.iree_backend.link.piece import wrappers
from workers.iree_backend.link.piece.arena import move_into_arena, witness_allocations
from workers.iree_backend.link.piece.packed_weights import share_packed_weights
from workers.iree_backend.link.piece.successions import allow_successions
from workers.iree_backend.mlir.contexts import new_context
from workers.iree_backend.mlir.locations import nodes_at
from workers.messages.results import Kernel, Piece, zipped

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
        sizes += [
            ops.constant(call.operands[-1]) for call in witness_allocations(self._symbols["main$async"])
        ]
        return None if None in sizes else sum(filter(None, sizes))

    def kernels(self) -> tuple[Kernel, ...]:
        found: dict[tuple[str, int | None], set[int]] = {}
        for callee, call in self._calls_of_main():
            if callee == ops.DISPATCH:
                counts = [ops.constant(count) for count in list(call.operands)[3:6]]
                workgroups = None if None in counts else math.prod(filter(None, counts))
                name = self._kernel_name(call.operands[2])
                found.setdefault((name, workgroups), set()).update(nodes_at(str(call.location)))
        return tuple(
            Kernel(name=name, workgroups=count, nodes=tuple(sorted(nodes)))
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
            prefix=prefix,
            zipped_body=b"",
            imports=imports,
            key_layout=tuple(key_layout),
            packed=packed,
            homes=homes,
        )
        # Among code that uses the arena, code that does not runs alone, so that neither need know of the other.
        runs_alone = is_cpu and homes is None
        waits_first = runs_alone or not callees.isdisjoint(_READS_ON_HOST if is_cpu else _TOUCHES_MEMORY)
        body = [
            *printed,
            *key_readers,
            *loaders,
            *successions,
            *([wrappers.packed_finder(prefix, len(packed))] if packed else []),
            wrappers.init_function(prefix, variables, has_init="__init" in own),
            wrappers.call_function(
                piece, variables, main_type, waits_first=waits_first, waits_last=runs_alone
            ),
        ]
        return piece.model_copy(update={"zipped_body": zipped("\n".join(body))})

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
        return layout, [wrappers.key_reader(prefix, len(layout) * KEY_LENGTH)] if layout else []

    def _load_executables_once(self, prefix: str) -> list[str]:
        """All uses share one loaded copy of the machine code, which also keeps it hot in the CPU's caches."""
        creations = [
            call for callee, call in self._calls.get("__init", []) if callee == "hal.executable.create"
        ]
        loaders = []
        for index, call in enumerate(creations):
            name = f"{prefix}.executable{index}"
            call.attributes["callee"] = mlir.FlatSymbolRefAttr.get(name)
            loaders.append(wrappers.executable_loader(name, [str(operand.type) for operand in call.operands]))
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


def _as_variable(op: mlir.Operation) -> Global:
    op.attributes["is_mutable"] = mlir.UnitAttr.get()
    return Global(_name(op), str(op.attributes["type"].value))
