"""The functions that relocation adds around IREE's own, all under the piece's prefix."""

from dataclasses import dataclass

from iree.compiler import ir as mlir

from workers.iree_backend.link.conventions import (
    BUFFER,
    EXECUTABLE,
    FENCE,
    FUNCTION_ATTRIBUTES,
    LIST,
    QUEUE,
    QUEUE_TYPES,
    VIEW,
    allocation_count,
    awaiting,
)
from workers.messages.results import Piece


@dataclass(frozen=True)
class VmGlobal:
    name: str
    kind: str
    type: str


def packed_finder(prefix: str, count: int) -> str:
    """`PREFIX.packed`. The linker supplies `PREFIX.cells`: for each use, the numbers of its `count` cells."""
    return f"""
vm.func private @{prefix}.packed(%number: i32, {QUEUE}, %size: i64) -> ({BUFFER}, i32) {FUNCTION_ATTRIBUTES} {{
  %use = vm.global.load.i32 @{prefix}.use : i32
  %count = vm.const.i32 {count}
  %first = vm.mul.i32 %use, %count : i32
  %place32 = vm.add.i32 %first, %number : i32
  %place = vm.ext.i32.i64.u %place32 : i32 -> i64
  %table = vm.const.ref.rodata @{prefix}.cells : !vm.buffer
  %cell = vm.buffer.load.i32 %table[%place] : !vm.buffer -> i32
  %buffer, %is_new = vm.call @farm.packed(%cell, %device, %affinity, %wait, %signal, %size)
    : (i32, {QUEUE_TYPES}, i64) -> ({BUFFER}, i32)
  vm.return %buffer, %is_new : {BUFFER}, i32
}}"""


def key_reader(prefix: str, stride: int) -> str:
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


def executable_loader(name: str, types: list[str]) -> str:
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


def init_function(prefix: str, variables: list[VmGlobal], *, has_init: bool) -> str:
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


def call_function(
    piece: Piece, variables: list[VmGlobal], main: mlir.FunctionType, *, waits_first: bool, waits_last: bool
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
