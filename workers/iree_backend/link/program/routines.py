"""The routines that every linked module holds once, and that its pieces call."""

from farm_runtime.bundle.calls import IN_PLACE, PACKED_ALIGNMENT
from workers.iree_backend.link.conventions import (
    ALLOCATOR,
    BUFFER,
    DEVICE,
    FENCE,
    FUNCTION_ATTRIBUTES,
    LIST,
    QUEUE,
    QUEUE_TYPES,
    SUCCESSOR,
    VIEW,
)
from workers.iree_backend.mlir.dispatch import DEVICE_LOCAL, TRANSFER_AND_STORAGE

SUPPORT = f"""
// Buffers by slot. One call at a time uses an arena, and the variants of a session share it.
vm.global.ref private mutable @farm.arena : {LIST}
// Signalled once all clusters before the current one have finished.
vm.global.ref private mutable @farm.turn : {FENCE}
// For each packed weight, a list that is empty or holds its buffer.
vm.global.ref private mutable @farm.cells : {LIST}
// Where new packed weights go, and how much of it they have taken.
vm.global.ref private mutable @farm.room : {BUFFER}
vm.global.i64 private mutable @farm.room_taken : i64

vm.func private @farm.await(%fence: {FENCE}) {FUNCTION_ATTRIBUTES} {{
  %forever = vm.const.i32 -1
  %flags = vm.const.i64 0
  vm.call.variadic.yieldable @hal.fence.await(%forever, %flags, %fence)
    <segment_sizes = dense<[-1, -1, 1]> : vector<3xi16>, segment_types = [i32, i64, {FENCE}]>
    : (i32, i64, {FENCE}) -> ^awaited (i32)
^awaited(%status: i32):
  vm.cond_br %status, ^failed, ^signalled
^failed:
  vm.fail %status, "a cluster failed on the device"
^signalled:
  vm.return
}}

vm.func private @farm.in_turn(%wait: {FENCE}) -> {FENCE} {FUNCTION_ATTRIBUTES} {{
  %flags = vm.const.i64 0
  %turn = vm.global.load.ref @farm.turn : {FENCE}
  %both = vm.call.variadic @hal.fence.join(%flags, [%wait, %turn]) : (i64, {FENCE} ...) -> {FENCE}
  vm.return %both : {FENCE}
}}

vm.func private @farm.pass_on({QUEUE}) {FUNCTION_ATTRIBUTES} {{
  %flags = vm.const.i64 0
  vm.call @hal.device.queue.barrier(%device, %affinity, %wait, %signal, %flags) : ({QUEUE_TYPES}, i64) -> ()
  vm.return
}}

vm.func private @farm.allocate(%size: i64) -> {BUFFER} {FUNCTION_ATTRIBUTES} {{
  %types = vm.const.i32 {DEVICE_LOCAL}
  %usage = vm.const.i32 {TRANSFER_AND_STORAGE}
  %first = vm.const.i32 0
  %anywhere = vm.const.i64 -1
  %device = vm.call @hal.devices.get(%first) : (i32) -> {DEVICE}
  %allocator = vm.call @hal.device.allocator(%device) : ({DEVICE}) -> {ALLOCATOR}
  %buffer = vm.call @hal.allocator.allocate(%allocator, %anywhere, %types, %usage, %size)
    : ({ALLOCATOR}, i64, i32, i32, i64) -> {BUFFER}
  vm.return %buffer : {BUFFER}
}}

// A buffer of at least that size, and the fence after which it may be written.
vm.func private @farm.take(%slot: i32, %wait: {FENCE}, %size: i64) -> ({BUFFER}, {FENCE}) {FUNCTION_ATTRIBUTES} {{
  %zero = vm.const.i32 0
  %one = vm.const.i32 1
  %ready = vm.call @farm.in_turn(%wait) : ({FENCE}) -> {FENCE}
  %is_fresh = vm.cmp.lt.i32.s %slot, %zero : i32
  vm.cond_br %is_fresh, ^fresh, ^find
^fresh:
  %fresh = vm.call @farm.allocate(%size) : (i64) -> {BUFFER}
  vm.return %fresh, %ready : {BUFFER}, {FENCE}
^find:
  %arena = vm.global.load.ref @farm.arena : {LIST}
  %count = vm.list.size %arena : ({LIST}) -> i32
  %is_listed = vm.cmp.lt.i32.s %slot, %count : i32
  vm.cond_br %is_listed, ^listed, ^extend
^extend:
  %longer = vm.add.i32 %slot, %one : i32
  vm.list.resize %arena, %longer : ({LIST}, i32)
  vm.br ^listed
^listed:
  %held = vm.list.get.ref %arena, %slot : ({LIST}, i32) -> {BUFFER}
  %is_held = vm.cmp.nz.ref %held : {BUFFER}
  vm.cond_br %is_held, ^held, ^replace(%size : i64)
^held:
  %length = vm.call @hal.buffer.length(%held) : ({BUFFER}) -> i64
  %is_short = vm.cmp.lt.i64.u %length, %size : i64
  // With room to spare, or a sequence that grows by one token would outgrow it on every call.
  %two = vm.const.i32 2
  %spare = vm.shr.i64.u %size, %two : i64
  %roomy = vm.add.i64 %size, %spare : i64
  vm.cond_br %is_short, ^replace(%roomy : i64), ^reuse
^reuse:
  vm.return %held, %ready : {BUFFER}, {FENCE}
^replace(%new_size: i64):
  %new = vm.call @farm.allocate(%new_size) : (i64) -> {BUFFER}
  vm.list.set.ref %arena, %slot, %new : ({LIST}, i32, {BUFFER})
  vm.return %new, %ready : {BUFFER}, {FENCE}
}}

vm.global.i32 private mutable @farm.is_in_place : i32
vm.func private @{IN_PLACE}() {{
  %one = vm.const.i32 1
  vm.global.store.i32 %one, @farm.is_in_place : i32
  vm.return
}}
vm.export @{IN_PLACE}

// The memory for a present cache.
vm.func private @{SUCCESSOR}(%past: {VIEW}, %size: i64) -> {BUFFER} {FUNCTION_ATTRIBUTES} {{
  %is_in_place = vm.global.load.i32 @farm.is_in_place : i32
  vm.cond_br %is_in_place, ^in_place, ^fresh
^fresh:
  %fresh = vm.call @farm.allocate(%size) : (i64) -> {BUFFER}
  vm.return %fresh : {BUFFER}
^in_place:
  %buffer = vm.call @hal.buffer_view.buffer(%past) : ({VIEW}) -> {BUFFER}
  %length = vm.call @hal.buffer.length(%buffer) : ({BUFFER}) -> i64
  %fits = vm.cmp.eq.i64 %length, %size : i64
  vm.cond_br %fits, ^fits, ^full
^fits:
  vm.return %buffer : {BUFFER}
^full:
  %invalid_argument = vm.const.i32 3
  vm.fail %invalid_argument, "the memory that is bound as the cache has no room for more tokens"
}}

// The cell's buffer, and 1 if it is new and so must be filled.
vm.func private @farm.packed(%number: i32, {QUEUE}, %size: i64) -> ({BUFFER}, i32) {FUNCTION_ATTRIBUTES} {{
  %zero = vm.const.i32 0
  %one = vm.const.i32 1
  vm.call @farm.pass_on(%device, %affinity, %wait, %signal) : ({QUEUE_TYPES}) -> ()
  %cells = vm.global.load.ref @farm.cells : {LIST}
  %cell = vm.list.get.ref %cells, %number : ({LIST}, i32) -> {LIST}
  %is_filled = vm.list.size %cell : ({LIST}) -> i32
  vm.cond_br %is_filled, ^filled, ^empty
^filled:
  %known = vm.list.get.ref %cell, %zero : ({LIST}, i32) -> {BUFFER}
  vm.return %known, %zero : {BUFFER}, i32
^empty:
  %room = vm.global.load.ref @farm.room : {BUFFER}
  %start = vm.global.load.i64 @farm.room_taken : i64
  %new = vm.call @hal.buffer.subspan(%room, %start, %size) : ({BUFFER}, i64, i64) -> {BUFFER}
  %slack = vm.const.i64 {PACKED_ALIGNMENT - 1}
  %mask = vm.const.i64 {-PACKED_ALIGNMENT}
  %end = vm.add.i64 %start, %size : i64
  %beyond = vm.add.i64 %end, %slack : i64
  %taken = vm.and.i64 %beyond, %mask : i64
  vm.global.store.i64 %taken, @farm.room_taken : i64
  vm.list.resize %cell, %one : ({LIST}, i32)
  vm.list.set.ref %cell, %zero, %new : ({LIST}, i32, {BUFFER})
  vm.return %new, %one : {BUFFER}, i32
}}
"""
