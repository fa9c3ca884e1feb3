"""The allocations and the workgroups of dynamic code, read from its arithmetic."""

import pytest

from workers.iree_backend.kernels.cpus import CPUS, cpu_for
from workers.iree_backend.kernels.reach import has_kernels
from workers.iree_backend.link.piece.call_figures import PieceReader
from workers.messages.results import Kernel, Piece, zipped

BODY = """vm.rodata private @p__utf8_k <alignment = 1> "main$async_sum"
vm.func private @p_record(%arg0: i64) -> !vm.ref<!hal.command_buffer> {
  %c1 = vm.const.i32 1
  %name = vm.const.ref.rodata @p__utf8_k : !vm.buffer
  %0 = vm.call @hal.executable.lookup.function(%code, %name) {nosideeffects} : (!vm.ref<!hal.executable>) -> i64
  %1 = vm.trunc.i64.i32 %arg0 : i64 -> i32
  vm.call.variadic @hal.command_buffer.dispatch(%ref, %code, %0, %1, %1, %c1, %zero, [], []) : ()
}
vm.func private @p_main$async(%arg0: !vm.ref<!hal.buffer_view>, %arg1: !vm.ref<!hal.fence>) {
  %c1 = vm.const.i32 1
  %c4 = vm.const.i64 4
  %c-64 = vm.const.i64 -64
  %0 = vm.call @hal.buffer_view.dim(%arg0, %c1) {nosideeffects} : (!vm.ref<!hal.buffer_view>, i32) -> i64
  %1 = SIZE
  %ref:2 = vm.call @farm.take(%c1, %arg1, %1) : (i32, !vm.ref<!hal.fence>, i64) -> ()
  %ref_1 = vm.call @p_record(%0) : (i64) -> !vm.ref<!hal.command_buffer>
}"""


def figures(size, length):
    piece = Piece(prefix="p", zipped_body=zipped(BODY.replace("SIZE", size)), imports={}, key_layout=())
    return PieceReader(piece).figures([(2, length)])


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("vm.fma.i64 %0, %c4, %c4 : i64", 404),
        ("vm.and.i64 %0, %c-64 : i64", 64),
        ("vm.div.i64.s %c-64, %0 : i64", 0),
        ("vm.min.i64.u %0, %c-64 : i64", 100),
        ("vm.min.i64.s %0, %c-64 : i64", -64),
        ("vm.select.i64 %c1, %c4, %0 : i64", 4),
        ("vm.call @hal.buffer.load(%ref, %c4, %c1) : (!vm.ref<!hal.buffer>, i64, i32) -> i32", None),
    ],
)
def test_sizes_follow_the_vm_s_arithmetic(size, expected):
    assert figures(size, 100).allocated_bytes == expected


@pytest.mark.parametrize(("length", "expected"), [(7, 49), (None, None)])
def test_workgroups_are_followed_into_the_function_that_records_them(length, expected):
    counted = figures("vm.const.i64 0", length).counted([Kernel(name="sum", workgroups=None, nodes=(3,))])
    assert counted == (Kernel(name="sum", workgroups=expected, nodes=(3,)),)


def test_the_quick_answer_on_kernels_is_that_of_their_table():
    known = [(architecture, needed.split()) for architecture, cpus in CPUS.items() for needed in cpus]
    for cpu in [*known, ("x86_64", ["avx2"]), ("x86_64", []), ("riscv64", []), ("", [])]:
        assert has_kernels(*cpu) == (cpu_for(*cpu) is not None)
