"""The targets that have short names, and the ways to spell them."""

import functools
import re

from farm_runtime.bundle.target import SYNONYMS

CPUS = {
    "x86_64": {
        "x86-64": "Any 64-bit x86 CPU (SSE2)",
        "x86-64-v2": "x86 with SSE4.2",
        "x86-64-v3": "x86 with AVX2 and FMA",
        "x86-64-v4": "x86 with AVX-512",
        "sandybridge": "Intel Sandy Bridge",
        "haswell": "Intel Haswell",
        "broadwell": "Intel Broadwell",
        "skylake": "Intel Skylake, desktop",
        "skylake-avx512": "Intel Xeon Skylake",
        "cascadelake": "Intel Xeon Cascade Lake",
        "icelake-client": "Intel Ice Lake, laptop",
        "icelake-server": "Intel Xeon Ice Lake",
        "tigerlake": "Intel Tiger Lake",
        "alderlake": "Intel Alder Lake",
        "raptorlake": "Intel Raptor Lake",
        "meteorlake": "Intel Meteor Lake",
        "arrowlake": "Intel Arrow Lake",
        "sapphirerapids": "Intel Xeon Sapphire Rapids",
        "emeraldrapids": "Intel Xeon Emerald Rapids",
        "graniterapids": "Intel Xeon Granite Rapids",
        "znver1": "AMD Zen",
        "znver2": "AMD Zen 2",
        "znver3": "AMD Zen 3",
        "znver4": "AMD Zen 4",
        "znver5": "AMD Zen 5",
    },
    "aarch64": {
        "aarch64": "Any 64-bit Arm CPU (Armv8-A)",
        "cortex-a53": "Arm Cortex-A53, as in Raspberry Pi 3",
        "cortex-a55": "Arm Cortex-A55",
        "cortex-a72": "Arm Cortex-A72, as in Raspberry Pi 4",
        "cortex-a76": "Arm Cortex-A76, as in Raspberry Pi 5",
        "cortex-a78": "Arm Cortex-A78",
        "cortex-a78ae": "Arm Cortex-A78AE, as in Jetson Orin",
        "neoverse-n1": "Arm Neoverse N1, as in Graviton2 and Ampere Altra",
        "neoverse-n2": "Arm Neoverse N2",
        "neoverse-v1": "Arm Neoverse V1, as in Graviton3",
        "neoverse-v2": "Arm Neoverse V2, as in Graviton4 and Grace",
        "apple-m1": "Apple M1",
        "apple-m2": "Apple M2",
        "apple-m3": "Apple M3",
        "apple-m4": "Apple M4",
    },
}

GPUS = {
    "cuda-sm_60": "NVIDIA Pascal",
    "cuda-sm_70": "NVIDIA Volta",
    "cuda-sm_75": "NVIDIA Turing",
    "cuda-sm_80": "NVIDIA A100",
    "cuda-sm_86": "NVIDIA RTX 30 series",
    "cuda-sm_87": "NVIDIA Jetson Orin",
    "cuda-sm_89": "NVIDIA Ada",
    "cuda-sm_90": "NVIDIA H100 and H200",
    "cuda-sm_100": "NVIDIA B200",
    "cuda-sm_120": "NVIDIA RTX 50 series",
    "cuda-sm_121": "NVIDIA GB10",
    "hip-gfx908": "AMD MI100",
    "hip-gfx90a": "AMD MI200 series",
    "hip-gfx942": "AMD MI300 series",
    "hip-gfx950": "AMD MI350 series",
    "hip-gfx1030": "AMD RX 6800 and 6900",
    "hip-gfx1100": "AMD RX 7900",
    "hip-gfx1101": "AMD RX 7700 and 7800",
    "hip-gfx1103": "AMD Radeon 780M",
    "hip-gfx1150": "AMD Strix Point",
    "hip-gfx1151": "AMD Strix Halo",
    "hip-gfx1200": "AMD RX 9060",
    "hip-gfx1201": "AMD RX 9070",
    "vulkan": "Vulkan on any GPU that has 64-bit integers",
    "vulkan-baseline": "Vulkan with no optional features; ops on 64-bit integers may fall back",
    "vulkan-rdna1": "Vulkan on AMD RDNA",
    "vulkan-rdna2": "Vulkan on AMD RDNA 2",
    "vulkan-rdna3": "Vulkan on AMD RDNA 3",
    "vulkan-rdna4": "Vulkan on AMD RDNA 4",
    "vulkan-pascal": "Vulkan on NVIDIA Pascal",
    "vulkan-volta": "Vulkan on NVIDIA Volta",
    "vulkan-turing": "Vulkan on NVIDIA Turing",
    "vulkan-ampere": "Vulkan on NVIDIA Ampere",
    "vulkan-ada": "Vulkan on NVIDIA Ada",
    "vulkan-valhall4": "Vulkan on Arm Mali Valhall, fourth generation",
    "vulkan-adreno": "Vulkan on Qualcomm Adreno",
}


def known_targets() -> list[tuple[str, str]]:
    """Each short name, with a description."""
    cpus = [entry for named in CPUS.values() for entry in named.items()]
    return [("host", "The CPU of the machine that runs the build's driver"), *cpus, *GPUS.items()]


def canonical_name(spelling: str) -> str | None:
    """The listed name that `spelling` means: "cuda-sm_80" for "SM80". None if it means none."""
    return _by_letters().get(_letters(spelling))


def _letters(spelling: str) -> str:
    return re.sub(r"[-_:/\s]", "", spelling.lower())


@functools.cache
def _by_letters() -> dict[str, str]:
    spellings = {name: name for name, _ in known_targets()} | SYNONYMS
    for name in GPUS:
        driver, _, chip = name.partition("-")
        if driver != "vulkan":
            spellings[chip] = name
        if driver == "hip":
            spellings[f"rocm-{chip}"] = name
    return {_letters(spelling): name for spelling, name in spellings.items()}
