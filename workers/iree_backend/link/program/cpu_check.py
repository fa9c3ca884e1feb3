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
from workers.iree_backend.link.conventions import (
    BINDING,
    BUFFER,
    COMMANDS,
    DEVICE,
    EXECUTABLE,
    FUNCTION_ATTRIBUTES,
)
from workers.iree_backend.mlir.tools import compile_executable

REQUIRE_CPU = "farm.require_cpu"
"""(). Fails, or returns having done nothing."""

_QUERY_TYPE = f"({DEVICE}, !vm.buffer, !vm.buffer) -> (i32, i64)"

_INCOMPATIBLE = 18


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
    head = f"vm.func private @{REQUIRE_CPU}() {FUNCTION_ATTRIBUTES} {{"
    if target is None or not (features := needed_features(target)):
        return f"{head}\nvm.return\n}}"
    reader, kernel = _READERS[target.architecture], _kernel(target.architecture)
    texts = ["hal.executable.format", "hal.cpu", "read", reader.executable_format]
    # On macOS the runtime denies SME whatever the CPU, and IREE emits it only beside SVE, which no Mac has.
    asked = [name for name in features if reader.witness and ("sve" in features or "sme" not in name)]
    read = [name for name in features if name in reader.marks]
    texts += [reader.witness, *asked] if asked else []
    lines = [
        *(f'vm.rodata private @"farm.cpu.{text}" "{text}"' for text in texts),
        f'vm.rodata private @farm.cpu.code <alignment = 16> dense<"0x{kernel.hex()}"> : vector<{len(kernel)}xi8>',
        f"vm.global.ref private mutable @farm.cpu.executable : {EXECUTABLE}",
        head,
        *(f'%{_spelt(text)} = vm.const.ref.rodata @"farm.cpu.{text}" : !vm.buffer' for text in texts),
        _loading(reader),
        *([_query("hal.cpu", reader.witness, "^done", "^done")] if asked else []),
        *(_query("hal.cpu", name, None, f"^lacks_{_spelt(name)}") for name in asked),
        *([_reading()] if read else []),
        *(_marked(name, place, mark) for name in read for place, mark in enumerate(reader.marks[name])),
        "vm.br ^done\n^done:\nvm.return",
        *(
            f'^lacks_{_spelt(name)}:\nvm.fail %incompatible, "this CPU lacks {name}, which the module was compiled'
            ' to use; build it for a target that this CPU has"'
            for name in dict.fromkeys([*asked, *read])
        ),
        "}",
    ]
    return "\n".join(lines)


def _loading(reader: _Reader) -> str:
    """On another architecture the pieces say what is wrong. The runtime looks at the CPU once it has loaded code."""
    return f"""
%zero = vm.const.i32 0
%flags = vm.const.i64 0
%anywhere = vm.const.i64 -1
%incompatible = vm.const.i32 {_INCOMPATIBLE}
%device = vm.call @hal.devices.get(%zero) : (i32) -> {DEVICE}
{_query("hal.executable.format", reader.executable_format, "^done", "^done")}
%code = vm.const.ref.rodata @farm.cpu.code : !vm.buffer
%none = vm.const.ref.zero : !vm.buffer
%executable = vm.call @hal.executable.create(%device, %anywhere, %{_spelt(reader.executable_format)}, %code, %none)
  : ({DEVICE}, i64, !vm.buffer, !vm.buffer, !vm.buffer) -> {EXECUTABLE}
vm.global.store.ref %executable, @farm.cpu.executable : {EXECUTABLE}"""


def _query(category: str, key: str, if_unknown: str | None, if_denied: str) -> str:
    name = _spelt(key)
    return f"""
%known_{name}, %has_{name} = vm.call @hal.device.query.i64(%device, %{_spelt(category)}, %{name}) : {_QUERY_TYPE}
vm.cond_br %known_{name}, ^known_{name}, {if_unknown or f"^past_{name}"}
^known_{name}:
%yes_{name} = vm.cmp.nz.i64 %has_{name} : i64
vm.cond_br %yes_{name}, ^past_{name}, {if_denied}
^past_{name}:"""


def _reading() -> str:
    return f"""
%one = vm.const.i32 1
%four = vm.const.i32 4
%any_commands = vm.const.i32 3
%size = vm.const.i64 {4 * cpuid.WORD_COUNT}
%words = vm.call @farm.allocate(%size) : (i64) -> {BUFFER}
%kernel = vm.call @hal.executable.lookup.function(%executable, %read) : ({EXECUTABLE}, !vm.buffer) -> i64
%commands = vm.call @farm.record(%any_commands) : (i32) -> {COMMANDS}
vm.call.variadic @hal.command_buffer.dispatch(%commands, %executable, %kernel, %one, %one, %one, %flags, [],
  [(%zero, %zero, %words, %flags, %size)])
  : ({COMMANDS}, {EXECUTABLE}, i64, i32, i32, i32, i64, i32 ..., {BINDING} ...)
vm.call @farm.submit(%commands) : ({COMMANDS}) -> ()"""


def _marked(feature: str, place: int, mark: cpuid.Mark) -> str:
    name, (word, mask) = f"{_spelt(feature)}_{place}", mark
    return f"""
%at_{name} = vm.const.i64 {4 * word}
%word_{name} = vm.call @hal.buffer.load(%words, %at_{name}, %four) : ({BUFFER}, i64, i32) -> i32
%mask_{name} = vm.const.i32 {mask}
%bits_{name} = vm.and.i32 %word_{name}, %mask_{name} : i32
vm.cond_br %bits_{name}, ^marked_{name}, ^lacks_{_spelt(feature)}
^marked_{name}:"""


def _spelt(text: str) -> str:
    return text.replace("-", "_").replace(".", "_")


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
