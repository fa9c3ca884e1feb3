"""The routines with which a module's branches, loops and guards read, make, slice and stack tensors.

They run between calls of its other functions, while the device has nothing queued.
"""

from farm_runtime.bundle.calls import PACKED_ALIGNMENT
from workers.iree_backend.link.conventions import (
    ALLOCATOR,
    BUFFER,
    COMMANDS,
    DEVICE,
    FENCE,
    FUNCTION_ATTRIBUTES,
    INVALID_ARGUMENT,
    LIST,
    VIEW,
    awaiting,
)

_STAGING_TYPES, _STAGING_USAGE = 86, 150998019
"""Host memory that the device can copy to and from: what IREE's own code takes to read a value."""
_ONE_SHOT, _TRANSFER = 1, 1


_CONSTANTS = """
  %no = vm.const.i32 0
  %yes = vm.const.i32 1
  %zero = vm.const.i64 0
  %one = vm.const.i64 1"""


_RECORD_COPIES = f"""%transfer = vm.const.i32 {_TRANSFER}
  %commands = vm.call @farm.record(%transfer) : (i32) -> {COMMANDS}"""


def _copy(source: str, start: str, target: str, place: str) -> str:
    """Records a copy of `%length` bytes."""
    operands = f"%commands, %no, %no, {source}, {start}, {target}, {place}, %length, %zero"
    types = f"{COMMANDS}, i32, i32, {BUFFER}, i64, {BUFFER}, i64, i64, i64"
    return f"vm.call @hal.command_buffer.copy_buffer({operands}) : ({types}) -> ()"


def _copying(source: str, start: str, target: str) -> str:
    return f"""{_RECORD_COPIES}
  {_copy(source, start, target, "%zero")}
  vm.call @farm.submit(%commands) : ({COMMANDS}) -> ()"""


def tensor_routines(*, is_cpu: bool) -> str:
    return _shapes() + _commands() + _scalars(is_cpu) + _rows(is_cpu)


def _shapes() -> str:
    return f"""
// The product of the dims from this axis on.
vm.func private @farm.elements(%view: {VIEW}, %first: i32) -> i64 {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %rank = vm.call @hal.buffer_view.rank(%view) : ({VIEW}) -> i32
  vm.br ^next(%first, %one : i32, i64)
^next(%axis: i32, %count: i64):
  %more = vm.cmp.lt.i32.s %axis, %rank : i32
  vm.cond_br %more, ^multiply, ^done
^multiply:
  %dim = vm.call @hal.buffer_view.dim(%view, %axis) : ({VIEW}, i32) -> i64
  %product = vm.mul.i64 %count, %dim : i64
  %following = vm.add.i32 %axis, %yes : i32
  vm.br ^next(%following, %product : i32, i64)
^done:
  vm.return %count : i64
}}

// Adds a row to those of the earlier turns, whose shape it must have.
vm.func private @farm.append(%rows: {LIST}, %row: {VIEW}) {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %count = vm.list.size %rows : ({LIST}) -> i32
  %longer = vm.add.i32 %count, %yes : i32
  vm.list.resize %rows, %longer : ({LIST}, i32)
  vm.list.set.ref %rows, %count, %row : ({LIST}, i32, {VIEW})
  %first = vm.list.get.ref %rows, %no : ({LIST}, i32) -> {VIEW}
  %rank = vm.call @hal.buffer_view.rank(%row) : ({VIEW}) -> i32
  vm.br ^next(%no : i32)
^next(%axis: i32):
  %more = vm.cmp.lt.i32.s %axis, %rank : i32
  vm.cond_br %more, ^compare, ^done
^compare:
  %dim = vm.call @hal.buffer_view.dim(%row, %axis) : ({VIEW}, i32) -> i64
  %wanted = vm.call @hal.buffer_view.dim(%first, %axis) : ({VIEW}, i32) -> i64
  %is_same = vm.cmp.eq.i64 %dim, %wanted : i64
  %following = vm.add.i32 %axis, %yes : i32
  vm.cond_br %is_same, ^next(%following : i32), ^failed
^failed:
  %status = vm.const.i32 {INVALID_ARGUMENT}
  vm.fail %status, "the turns of a loop give one of its scan outputs rows of different shapes"
^done:
  vm.return
}}
"""


def _commands() -> str:
    return f"""
vm.func private @farm.record(%kinds: i32) -> {COMMANDS} {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %anywhere = vm.const.i64 -1
  %mode = vm.const.i32 {_ONE_SHOT}
  %device = vm.call @hal.devices.get(%no) : (i32) -> {DEVICE}
  %commands = vm.call @hal.command_buffer.create(%device, %mode, %kinds, %anywhere, %no)
    : ({DEVICE}, i32, i32, i64, i32) -> {COMMANDS}
  vm.return %commands : {COMMANDS}
}}

vm.func private @farm.submit(%commands: {COMMANDS}) {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %anywhere = vm.const.i64 -1
  %now = vm.const.ref.zero : {FENCE}
  %device = vm.call @hal.devices.get(%no) : (i32) -> {DEVICE}
  %done = vm.call @hal.fence.create(%device, %zero) : ({DEVICE}, i64) -> {FENCE}
  vm.call @hal.command_buffer.finalize(%commands) : ({COMMANDS}) -> ()
  vm.call @hal.device.queue.execute(%device, %anywhere, %now, %done, %commands, %zero)
    : ({DEVICE}, i64, {FENCE}, {FENCE}, {COMMANDS}, i64) -> ()
  {awaiting("%done")}
  vm.return
}}

// A buffer for that many bytes, which may be none. A GPU reads whole words.
vm.func private @farm.space(%length: i64) -> {BUFFER} {FUNCTION_ATTRIBUTES} {{
  %spare = vm.const.i64 8
  %size = vm.add.i64 %length, %spare : i64
  %buffer = vm.call @farm.allocate(%size) : (i64) -> {BUFFER}
  vm.return %buffer : {BUFFER}
}}
"""


def _scalars(is_cpu: bool) -> str:
    """The host can read and write a CPU's buffers, and reaches a GPU's through a copy."""
    staging = f"""%types = vm.const.i32 {_STAGING_TYPES}
  %usage = vm.const.i32 {_STAGING_USAGE}
  %anywhere = vm.const.i64 -1
  %spare = vm.const.i64 8
  %size = vm.add.i64 %length, %spare : i64
  %device = vm.call @hal.devices.get(%no) : (i32) -> {DEVICE}
  %allocator = vm.call @hal.device.allocator(%device) : ({DEVICE}) -> {ALLOCATOR}
  %staged = vm.call @hal.allocator.allocate(%allocator, %anywhere, %types, %usage, %size)
    : ({ALLOCATOR}, i64, i32, i32, i64) -> {BUFFER}"""
    mapped = "%buffer" if is_cpu else "%staged"
    return f"""
// A buffer in which the host can read the first bytes of the tensor.
vm.func private @farm.readable(%view: {VIEW}, %length: i64) -> {BUFFER} {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %buffer = vm.call @hal.buffer_view.buffer(%view) : ({VIEW}) -> {BUFFER}
  {"" if is_cpu else staging}
  {"" if is_cpu else _copying("%buffer", "%zero", "%staged")}
  vm.return {mapped} : {BUFFER}
}}

// The same for a tensor that must have one element.
vm.func private @farm.scalar(%view: {VIEW}, %length: i64) -> {BUFFER} {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %count = vm.call @farm.elements(%view, %no) : ({VIEW}, i32) -> i64
  %is_one = vm.cmp.eq.i64 %count, %one : i64
  vm.cond_br %is_one, ^read, ^failed
^failed:
  %status = vm.const.i32 {INVALID_ARGUMENT}
  vm.fail %status, "a condition, a count, a pin or a seed must have one element"
^read:
  %buffer = vm.call @farm.readable(%view, %length) : ({VIEW}, i64) -> {BUFFER}
  vm.return %buffer : {BUFFER}
}}

vm.func private @farm.read_bool(%view: {VIEW}) -> i32 {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %buffer = vm.call @farm.scalar(%view, %one) : ({VIEW}, i64) -> {BUFFER}
  %byte = vm.call @hal.buffer.load(%buffer, %zero, %yes) : ({BUFFER}, i64, i32) -> i32
  %holds = vm.cmp.nz.i32 %byte : i32
  vm.return %holds : i32
}}

vm.func private @farm.read_count(%view: {VIEW}) -> i64 {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %length = vm.const.i64 8
  %buffer = vm.call @farm.scalar(%view, %length) : ({VIEW}, i64) -> {BUFFER}
  %count = vm.call @farm.word(%buffer, %zero) : ({BUFFER}, i64) -> i64
  vm.return %count : i64
}}

vm.func private @farm.word(%buffer: {BUFFER}, %start: i64) -> i64 {FUNCTION_ATTRIBUTES} {{
  %four = vm.const.i64 4
  %half = vm.const.i32 4
  %bits = vm.const.i32 32
  %middle = vm.add.i64 %start, %four : i64
  %low32 = vm.call @hal.buffer.load(%buffer, %start, %half) : ({BUFFER}, i64, i32) -> i32
  %high32 = vm.call @hal.buffer.load(%buffer, %middle, %half) : ({BUFFER}, i64, i32) -> i32
  %low = vm.ext.i32.i64.u %low32 : i32 -> i64
  %high = vm.ext.i32.i64.u %high32 : i32 -> i64
  %raised = vm.shl.i64 %high, %bits : i64
  %count = vm.or.i64 %raised, %low : i64
  vm.return %count : i64
}}

vm.func private @farm.write_count(%count: i64) -> {BUFFER} {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %length = vm.const.i64 8
  %middle = vm.const.i64 4
  %half = vm.const.i32 4
  %bits = vm.const.i32 32
  %buffer = vm.call @farm.allocate(%length) : (i64) -> {BUFFER}
  {"" if is_cpu else staging}
  %lowered = vm.shr.i64.u %count, %bits : i64
  %low = vm.trunc.i64.i32 %count : i64 -> i32
  %high = vm.trunc.i64.i32 %lowered : i64 -> i32
  vm.call @hal.buffer.store(%low, {mapped}, %zero, %half) : (i32, {BUFFER}, i64, i32) -> ()
  vm.call @hal.buffer.store(%high, {mapped}, %middle, %half) : (i32, {BUFFER}, i64, i32) -> ()
  {"" if is_cpu else _copying("%staged", "%zero", "%buffer")}
  vm.return %buffer : {BUFFER}
}}
"""


def _rows(is_cpu: bool) -> str:
    """Compiled code takes each buffer to be aligned, so a row that is not is copied."""
    in_place = f"""%mask = vm.const.i64 {PACKED_ALIGNMENT - 1}
  %rest = vm.and.i64 %start, %mask : i64
  %is_aligned = vm.cmp.eq.i64 %rest, %zero : i64
  vm.cond_br %is_aligned, ^aligned, ^copy
^aligned:
  %part = vm.call @hal.buffer.subspan(%buffer, %start, %length) : ({BUFFER}, i64, i64) -> {BUFFER}
  vm.return %part : {BUFFER}
^copy:"""
    return f"""
vm.func private @farm.row(%whole: {VIEW}, %number: i64, %length: i64) -> {BUFFER} {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %buffer = vm.call @hal.buffer_view.buffer(%whole) : ({VIEW}) -> {BUFFER}
  %start = vm.mul.i64 %number, %length : i64
  %has_bytes = vm.cmp.nz.i64 %length : i64
  vm.cond_br %has_bytes, ^find, ^empty
^empty:
  vm.return %buffer : {BUFFER}
^find:
  {in_place if is_cpu else ""}
  %row = vm.call @farm.space(%length) : (i64) -> {BUFFER}
  {_copying("%buffer", "%start", "%row")}
  vm.return %row : {BUFFER}
}}

// The rows, each of that length, one after another.
vm.func private @farm.stack(%rows: {LIST}, %length: i64, %is_reversed: i32) -> {BUFFER}
  {FUNCTION_ATTRIBUTES} {{{_CONSTANTS}
  %count = vm.list.size %rows : ({LIST}) -> i32
  %last = vm.sub.i32 %count, %yes : i32
  %count64 = vm.ext.i32.i64.u %count : i32 -> i64
  %total = vm.mul.i64 %count64, %length : i64
  %whole = vm.call @farm.space(%total) : (i64) -> {BUFFER}
  %has_bytes = vm.cmp.nz.i64 %total : i64
  vm.cond_br %has_bytes, ^record, ^done
^record:
  {_RECORD_COPIES}
  vm.br ^next(%no, %zero : i32, i64)
^next(%number: i32, %place: i64):
  %backwards = vm.sub.i32 %last, %number : i32
  %turn = vm.select.i32 %is_reversed, %backwards, %number : i32
  %row = vm.list.get.ref %rows, %turn : ({LIST}, i32) -> {VIEW}
  %buffer = vm.call @hal.buffer_view.buffer(%row) : ({VIEW}) -> {BUFFER}
  {_copy("%buffer", "%zero", "%whole", "%place")}
  %following = vm.add.i32 %number, %yes : i32
  %beyond = vm.add.i64 %place, %length : i64
  %more = vm.cmp.lt.i32.s %following, %count : i32
  vm.cond_br %more, ^next(%following, %beyond : i32, i64), ^submit
^submit:
  vm.call @farm.submit(%commands) : ({COMMANDS}) -> ()
  vm.br ^done
^done:
  vm.return %whole : {BUFFER}
}}
"""
