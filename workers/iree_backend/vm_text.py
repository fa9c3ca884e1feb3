"""Spellings in IREE's VM dialect that the relocator and the linker share."""

VIEW = "!vm.ref<!hal.buffer_view>"
FENCE = "!vm.ref<!hal.fence>"
DEVICE = "!vm.ref<!hal.device>"
FUNCTION_ATTRIBUTES = "attributes {vm.unwind, vm.yield, inlining_policy = #util.inline.never}"


def awaiting(fence: str) -> str:
    """Operations that go on only once `fence` is signalled. A function can hold them once."""
    return f"""%forever = vm.const.i32 -1
%wait_flags = vm.const.i64 0
vm.call.variadic.yieldable @hal.fence.await(%forever, %wait_flags, {fence})
  <segment_sizes = dense<[-1, -1, 1]> : vector<3xi16>, segment_types = [i32, i64, {FENCE}]>
  : (i32, i64, {FENCE}) -> ^awaited (i32)
^awaited(%status: i32):
vm.cond_br %status, ^failed, ^signalled
^failed:
vm.fail %status, "a cluster failed on the device"
^signalled:"""
