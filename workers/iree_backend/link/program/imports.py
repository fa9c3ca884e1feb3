"""The functions of IREE's runtime that the linker's own code calls. Each piece brings those that it calls."""

from workers.iree_backend.link.conventions import (
    ALLOCATOR,
    BINDING,
    BUFFER,
    COMMANDS,
    DEVICE,
    EXECUTABLE,
    FENCE,
    QUEUE,
    SESSION_PRESENT,
    VIEW,
)

_PURE = "attributes {nosideeffects}"

IMPORTS = {
    name: f"vm.import private @{name}{signature}"
    for name, signature in {
        "hal.allocator.allocate": f"(%allocator : {ALLOCATOR}, %affinity : i64, %types : i32,"
        f" %usage : i32, %size : i64) -> {BUFFER}",
        "hal.buffer.length": f"(%buffer : {BUFFER}) -> i64 {_PURE}",
        "hal.buffer.load": f"(%buffer : {BUFFER}, %offset : i64, %length : i32) -> i32",
        "hal.buffer.store": f"(%value : i32, %buffer : {BUFFER}, %offset : i64, %length : i32)",
        "hal.buffer.subspan": f"(%buffer : {BUFFER}, %offset : i64, %length : i64) -> {BUFFER} {_PURE}",
        "hal.buffer_view.buffer": f"(%view : {VIEW}) -> {BUFFER} {_PURE}",
        "hal.buffer_view.create": f"(%buffer : {BUFFER}, %offset : i64, %length : i64, %type : i32,"
        f" %encoding : i32, %shape : i64 ...) -> {VIEW} {_PURE}",
        "hal.buffer_view.dim": f"(%view : {VIEW}, %axis : i32) -> i64 {_PURE}",
        "hal.buffer_view.element_type": f"(%view : {VIEW}) -> i32 {_PURE}",
        "hal.buffer_view.rank": f"(%view : {VIEW}) -> i32 {_PURE}",
        "hal.command_buffer.copy_buffer": f"(%commands : {COMMANDS}, %source_slot : i32, %target_slot : i32,"
        f" %source : {BUFFER}, %start : i64, %target : {BUFFER}, %place : i64, %length : i64, %flags : i64)",
        "hal.command_buffer.create": f"(%device : {DEVICE}, %modes : i32, %kinds : i32, %affinity : i64,"
        f" %slots : i32) -> {COMMANDS} attributes {{minimum_version = 6 : i32}}",
        "hal.command_buffer.dispatch": f"(%commands : {COMMANDS}, %executable : {EXECUTABLE}, %kernel : i64,"
        f" %x : i32, %y : i32, %z : i32, %flags : i64, %constants : i32 ..., %bindings : {BINDING} ...)",
        "hal.command_buffer.finalize": f"(%commands : {COMMANDS})",
        "hal.device.allocator": f"(%device : {DEVICE}) -> {ALLOCATOR} {_PURE}",
        "hal.device.query.i64": f"(%device : {DEVICE}, %category : !vm.buffer, %key : !vm.buffer)"
        f" -> (i32, i64) {_PURE}",
        "hal.device.queue.barrier": f"({QUEUE}, %flags : i64)",
        "hal.device.queue.execute": f"(%device : {DEVICE}, %affinity : i64, %wait : {FENCE}, %signal : {FENCE},"
        f" %commands : {COMMANDS}, %flags : i64)",
        "hal.devices.get": f"(%index : i32) -> {DEVICE} {_PURE}",
        "hal.executable.create": f"(%device : {DEVICE}, %affinity : i64, %format : !vm.buffer,"
        f" %data : !vm.buffer, %constants : !vm.buffer) -> {EXECUTABLE} {_PURE}",
        "hal.executable.lookup.function": f"(%executable : {EXECUTABLE}, %name : !vm.buffer) -> i64 {_PURE}",
        "hal.fence.await": f"(%millis : i32, %flags : i64, %fences : {FENCE} ...) -> i32 attributes {{vm.yield}}",
        "hal.fence.create": f"(%device : {DEVICE}, %flags : i64) -> {FENCE}",
        "hal.fence.join": f"(%flags : i64, %fences : {FENCE} ...) -> {FENCE} {_PURE}",
    }.items()
} | {SESSION_PRESENT: f"vm.import private optional @{SESSION_PRESENT}()"}
