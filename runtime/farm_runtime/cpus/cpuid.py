"""An x86-64 CPU's own account of its features. Linux's list of flags leaves out the newest of them.

Sessions and exported modules run the same machine code, and read its words by the same table.
"""

import ctypes
import mmap
from collections.abc import Sequence
from functools import cache

WORD_COUNT = 9
MACHINE_CODE = bytes.fromhex(
    "4989d8"  # r8 = rbx
    "b801000080 0fa2 890f"  # Leaf 0x80000001: word 0 = ecx
    "b801000000 0fa2 894f04"  # Leaf 1: word 1 = ecx
    "0fbae11b 7308 31c9 0f01d0 894708"  # If the system has turned XSAVE on: word 2 = XCR0
    "31c0 0fa2 89c6 83fe07 7239"  # esi = the last leaf; stop if it is below 7
    "b807000000 31c9 0fa2 895f0c 894f10 895714"  # Leaf 7: words 3, 4 and 5 = ebx, ecx and edx
    "85c0 7423"  # Stop if it has no subleaf 1
    "b807000000 b901000000 0fa2 894718 89571c"  # Subleaf 1: words 6 and 7 = eax and edx
    "83fe24 720c b824000000 31c9 0fa2 895f20"  # If there is a leaf 0x24: word 8 = ebx
    "4c89c3"  # rbx = r8
)
"""Fills the zeroed 32-bit words at rdi. It overwrites rax, rcx, rdx, rsi, r8 and the flags."""
_RETURN = b"\xc3"

Mark = tuple[int, int]
"""The number of a word, and a mask of which it must have some bit."""

_APX = ("ccmp", "cf", "egpr", "ndd", "nf", "ppx", "push2pop2", "zu")
_BITS = {
    0: "sahf:0 lzcnt:5 sse4a:6 prfchw:8 xop:11 fma4:16 tbm:21",
    1: "sse3:0 pclmul:1 ssse3:9 fma:12 cx16:13 sse4.1:19 sse4.2:20 crc32:20 movbe:22 popcnt:23 avx:28 f16c:29",
    3: "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 adx:19 avx512ifma:21 avx512cd:28 avx512bw:30 avx512vl:31",
    4: "avx512vbmi:1 avx512vbmi2:6 gfni:8 vpclmulqdq:10 avx512vnni:11 avx512bitalg:12 avx512vpopcntdq:14",
    5: "avx512vp2intersect:8 amx-bf16:22 avx512fp16:23 amx-tile:24 amx-int8:25",
    6: "avxvnni:4 avx512bf16:5 amx-fp16:21 avxifma:23 movrs:31",
    7: "avxvnniint8:4 avxneconvert:5 amx-complex:8 avxvnniint16:10 avx10.1:19 "
    + " ".join(f"{name}:21" for name in _APX),
}
_XCR0 = 2
_SAVED_REGISTERS = (
    (("avx512", "avx10"), 7),
    (("avx", "f16c", "fma", "vpclmulqdq", "xop"), 2),
    (("amx",), 18),
    (_APX, 19),
)
"""By how features' names start, the bit of XCR0 which says that the system saves their registers."""


@cache
def marks() -> dict[str, tuple[Mark, ...]]:
    """What proves each feature, by LLVM's name."""
    found: dict[str, tuple[Mark, ...]] = {}
    for word, listed in _BITS.items():
        for name, _, bit in (each.partition(":") for each in listed.split()):
            saved = [(_XCR0, 1 << state) for starts, state in _SAVED_REGISTERS if name.startswith(starts)]
            found[name] = ((word, 1 << int(bit)), *saved[:1])
    return found | {"avx10.2": (*found["avx10.1"], (8, 0xFE))}  # The low byte is AVX10's version.


def features_in(words: Sequence[int]) -> set[str]:
    return {name for name, needed in marks().items() if all(words[word] & mask for word, mask in needed)}


@cache
def words_here() -> tuple[int, ...]:
    words = (ctypes.c_uint32 * WORD_COUNT)()
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        page.write(MACHINE_CODE + _RETURN)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        # IREE's runtime loads compiled code in the same way, so a system that forbids this runs no bundle.
        if not ctypes.CDLL(None).mprotect(start, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            ctypes.cast(start, ctypes.CFUNCTYPE(None, ctypes.c_void_p))(words)
    return tuple(words)
