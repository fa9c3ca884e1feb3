"""Makes a module refuse a CPU that lacks its instructions. A session asks for itself, before it loads one.

IREE's runtime knows too few features: it cannot tell a Zen 3 from an Alder Lake, whose AVX-VNNI the kernels use.
So the module holds one more kernel, for the oldest CPU of its architecture, which reads the CPU's own registers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from farm_runtime.bundle.target import Target
from farm_runtime.cpus import cpuid
from farm_runtime.cpus.features import without_harmless
from workers.iree_backend.link.conventions import ANYWHERE, EXECUTABLE, I32, I64, Global
from workers.iree_backend.link.program import routines, tensors
from workers.iree_backend.link.writer import Register, VmWriter
from workers.iree_backend.mlir.tools import compile_executable

REQUIRE_CPU = "farm.require_cpu"
"""(). Fails, or returns having done nothing."""

_INCOMPATIBLE, _ANY_COMMANDS = 18, 3
_LOADED = Global("farm.cpu.executable", EXECUTABLE)


@dataclass(frozen=True)
class _Reader:
    """Assembly that fills the zeroed words at `$0`, and what in them proves each feature."""

    executable_format: str
    assembly: str
    constraints: str
    marks: Mapping[str, Sequence[cpuid.Mark]]
    witness: str = ""
    """If set, IREE's runtime is asked first. It knows nothing of a system on which it denies this feature."""


_READERS = {
    "x86_64": _Reader(
        "embedded-elf-x86_64",
        f".byte {', '.join(map(str, cpuid.MACHINE_CODE))}",
        "{rdi},~{rax},~{rcx},~{rdx},~{rsi},~{r8},~{flags},~{memory}",
        cpuid.marks(),
    ),
    # Linux lets a program read these registers since 4.11, which is older than any CPU with these features. macOS
    # does not, but every Mac has the first three. Of the two, only macOS keeps an address in TPIDRRO_EL0.
    "aarch64": _Reader(
        "embedded-elf-arm_64",
        "mov x9, #-1; mov x10, #-1; mov x11, #0; mrs x12, TPIDRRO_EL0; cbnz x12, 1f;"
        " mrs x9, ID_AA64ISAR0_EL1; mrs x10, ID_AA64ISAR1_EL1; mrs x11, ID_AA64ISAR2_EL1;"
        " 1: stp x9, x10, [$0]; str x11, [$0, #16]",
        "r,~{x9},~{x10},~{x11},~{x12},~{memory}",
        {
            "sha3": [(1, 0xF)],
            **dict.fromkeys(("complxnum", "v8.3a", "v8.4a"), ((2, 0xF0000),)),
            **dict.fromkeys(("fptoint", "v8.5a", "v8.6a", "v8.7a", "v9a", "v9.1a", "v9.2a"), ((3, 0xF),)),
            **dict.fromkeys(("mops", "v8.8a", "v9.3a"), ((4, 0xF0000),)),
        },
        witness="fp-armv8",
    ),
}


def needed_features(target: Target | None) -> list[str]:
    """All of the target that `cpu_test` depends on, but for its architecture."""
    if target is None or target.architecture not in _READERS:
        return []
    return sorted(without_harmless(target.architecture, target.features))


def cpu_test(target: Target | None) -> str:
    """The text of REQUIRE_CPU."""
    w = VmWriter()
    if target is not None and (features := needed_features(target)):
        _test(w, target.architecture, features)
    return f"{_LOADED.declaration}\n{w.function(REQUIRE_CPU)}"


def _test(w: VmWriter, architecture: str, features: Sequence[str]) -> None:
    reader, kernel, device = _READERS[architecture], _kernel(architecture), w.device()

    def stop_without(category: str, key: str) -> None:
        is_known, has = w.run("hal.device.query.i64", device, _text(w, category), _text(w, key))
        with w.when(is_known.equals(0) | has.equals(0)):
            w.give()

    def require(feature: str, holds: Register) -> None:
        message = f"this CPU lacks {feature}, which the module was compiled to use"
        w.require(holds, f"{message}; build it for a target that this CPU has", _INCOMPATIBLE)

    # On another architecture the pieces say what is wrong. The runtime looks at the CPU once it has loaded code.
    stop_without("hal.executable.format", reader.executable_format)
    code = w.data("farm.cpu.code", f'<alignment = 16> dense<"0x{kernel.hex()}"> : vector<{len(kernel)}xi8>')
    loaded = w.call("hal.executable.create", device, ANYWHERE, _text(w, reader.executable_format), code, None)
    w.store(_LOADED, loaded)
    # On macOS the runtime denies SME whatever the CPU, and IREE emits it only beside SVE, which no Mac has.
    if asked := [name for name in features if reader.witness and ("sve" in features or "sme" not in name)]:
        stop_without("hal.cpu", reader.witness)
    for name in asked:
        is_known, has = w.run("hal.device.query.i64", device, _text(w, "hal.cpu"), _text(w, name))
        require(name, is_known.equals(0) | has.is_set())
    if marks := [(name, *mark) for name in features for mark in reader.marks.get(name, ())]:
        words = _words(w, loaded)
        for name, word, mask in marks:
            require(name, w.call("hal.buffer.load", words, 4 * word, 4) & mask)


def _words(w: VmWriter, executable: Register) -> Register:
    words = w.call(routines.allocate, size := w.typed(4 * cpuid.WORD_COUNT, I64))
    kernel = w.call("hal.executable.lookup.function", executable, _text(w, "read"))
    binding = f"({w.typed(0, I32)}, {w.typed(0, I32)}, {words}, {w.typed(0, I64)}, {size})"
    commands = tensors.record(w, _ANY_COMMANDS)
    w.run("hal.command_buffer.dispatch", commands, executable, kernel, 1, 1, 1, 0, [], [binding])
    w.run(tensors.submit, commands)
    return words


def _text(w: VmWriter, text: str) -> Register:
    return w.data(f"farm.cpu.{text}", f'"{text}"')


@cache
def _kernel(architecture: str) -> bytes:
    reader, words = _READERS[architecture], f"memref<{cpuid.WORD_COUNT}xi32>"
    layout = "layout(#hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer>]>)"
    zeros = f"vector<{cpuid.WORD_COUNT}xi32>"
    return compile_executable(
        f"""
hal.executable.source public @cpu {{
  hal.executable.export public @read ordinal(0) {layout} count(%device: !hal.device) -> (index, index, index) {{
    %one = arith.constant 1 : index
    hal.return %one, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @read() {{
      %first = arith.constant 0 : index
      %zeros = arith.constant dense<0> : {zeros}
      %words = hal.interface.binding.subspan {layout} binding(0) : {words}
      vector.store %zeros, %words[%first] : {words}, {zeros}
      %place = memref.extract_aligned_pointer_as_index %words : {words} -> index
      %address = arith.index_cast %place : index to i64
      llvm.inline_asm has_side_effects "{reader.assembly}", "{reader.constraints}" %address : (i64) -> ()
      return
    }}
  }}
}}""",
        architecture,
    )
