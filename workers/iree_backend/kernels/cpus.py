"""What each CPU offers a kernel. Nothing else in the generator knows one CPU from another."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from onnx_ir import DataType


@dataclass(frozen=True)
class Dot:
    """An instruction that multiplies the elements of two 32-bit words, and sums the products, in each lane."""

    activations: DataType
    weights: DataType
    intrinsic: str = ""
    """Empty if plain operations spell it."""
    accumulates: bool = True
    """The intrinsic takes the running sum as its first operand."""
    widening: str = ""
    """If its sums are of 16 bits, two to a word: the intrinsic that adds those, as a product with ones."""

    @property
    def group(self) -> int:
        """How many elements a word holds."""
        return 32 // self.activations.bitwidth

    @property
    def total(self) -> DataType:
        return DataType.FLOAT if self.activations.is_floating_point() else DataType.INT32


FLOATS = Dot(DataType.FLOAT, DataType.FLOAT)
HALF_WEIGHTS = Dot(DataType.FLOAT, DataType.FLOAT16)
# x86's older product of bytes saturates, so without VNNI the operands are widened to 16 bits.
_PAIRS = Dot(DataType.INT16, DataType.INT16, accumulates=False)
_BYTES = Dot(DataType.UINT8, DataType.INT8)
_BFLOATS = Dot(DataType.BFLOAT16, DataType.BFLOAT16)


@dataclass(frozen=True)
class Cpu:
    lanes: int
    """Of 32 bits, in a vector register."""
    tiles: tuple[tuple[int, int], ...]
    """The rows and the vectors of sums that fit in the registers, best first."""
    integers: Dot
    bfloats: Dot | None = None
    nibbles: Dot | None = None
    """Faster than `integers`, and exact as long as the unsigned operand has at most 4 bits."""


def _without_vnni(lanes: int, tiles: tuple[tuple[int, int], ...], of_pairs: str, of_bytes: str) -> Cpu:
    nibbles = replace(_BYTES, intrinsic=of_bytes, accumulates=False, widening=of_pairs)
    return Cpu(lanes, tiles, replace(_PAIRS, intrinsic=of_pairs), nibbles=nibbles)


_AVX2 = _without_vnni(8, ((6, 2), (8, 1), (4, 3)), "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw")
_AVX2_VNNI = Cpu(_AVX2.lanes, _AVX2.tiles, replace(_BYTES, intrinsic="llvm.x86.avx512.vpdpbusd.256"))
_AVX512 = _without_vnni(
    16, ((8, 3), (6, 4), (8, 2), (8, 1)), "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmaddubs.w.512"
)
_AVX512_VNNI = Cpu(_AVX512.lanes, _AVX512.tiles, replace(_BYTES, intrinsic="llvm.x86.avx512.vpdpbusd.512"))
_NEON = Cpu(4, ((6, 4), (8, 2), (8, 1)), _PAIRS)
_NEON_DOT = replace(_NEON, integers=Dot(DataType.INT8, DataType.INT8, "llvm.aarch64.neon.sdot"))

CPUS: dict[str, dict[str, Cpu]] = {
    "x86_64": {
        "avx512bw avx512vnni avx512bf16": replace(
            _AVX512_VNNI, bfloats=replace(_BFLOATS, intrinsic="llvm.x86.avx512bf16.dpbf16ps.512")
        ),
        "avx512bw avx512vnni": _AVX512_VNNI,
        "avx512bw": _AVX512,
        "avx2 fma f16c avxvnni": _AVX2_VNNI,
        "avx2 fma f16c": _AVX2,
    },
    "aarch64": {
        "dotprod bf16": replace(_NEON_DOT, bfloats=replace(_BFLOATS, intrinsic="llvm.aarch64.neon.bfdot")),
        "dotprod": _NEON_DOT,
        "": _NEON,
    },
}
"""By architecture, then by the features that it needs, richest first."""


def cpu_for(architecture: str, features: Collection[str]) -> Cpu | None:
    choices = CPUS.get(architecture, {}).items()
    return next((cpu for needed, cpu in choices if set(needed.split()) <= set(features)), None)
