"""LLVM's names for CPU features, beside the names under which Linux reports them."""

from collections.abc import Iterable, Mapping, Set

# Features that no loader need ask for: every CPU of the architecture has them, or they are no instructions,
# or LLVM emits them only for intrinsics that tensor code never calls (system, cipher and random-number ones).
_HARMLESS = {
    "x86_64": """
        64bit cmov cx8 fxsr mmx sse sse2 x87
        aes cldemote clflushopt clwb clzero cmpccxadd enqcmd fsgsbase hreset invpcid kl lwp movdir64b movdiri
        mwaitx pconfig pku prefetchi ptwrite raoint rdpid rdpru rdrnd rdseed rtm serialize sgx sha sha512
        shstk sm3 sm4 tsxldtrk uintr usermsr vaes waitpkg wbnoinvd widekl xsave xsavec xsaveopt xsaves
        """,
    "aarch64": """
        fp-armv8 neon reserve-x18 v8a
        aes altnzcv am brbe ccdp ccidx ccpp chk clrbhb crc crypto ete fgt fpac ls64 mec mpam mte pauth perfmon
        predres rand ras rme sb sel2 sha2 sm4 spe spe-eef specres2 specrestrict ssbs sve-aes sve-sha3 sve-sm4
        tracev8.4 trbe vh wfxt
        """,
}
_SAME_NAME = {
    "x86_64": """
        adx avx avx2 avx512bw avx512cd avx512dq avx512f avx512ifma avx512vbmi avx512vl bmi2 cx16 f16c fma fma4
        gfni movbe popcnt sse4a ssse3 tbm vpclmulqdq xop
        """,
    "aarch64": "bf16 cssc faminmax flagm hbc i8mm lut sha3 sme sme2 sme2p1 sve sve2 sve2p1",
}
_OTHER_NAME = {
    "x86_64": {
        "amx-bf16": "amx_bf16",
        "amx-fp16": "amx_fp16",
        "amx-int8": "amx_int8",
        "amx-tile": "amx_tile",
        "avx10.1": "avx512_fp16",
        "avx512bf16": "avx512_bf16",
        "avx512bitalg": "avx512_bitalg",
        "avx512fp16": "avx512_fp16",
        "avx512vbmi2": "avx512_vbmi2",
        "avx512vnni": "avx512_vnni",
        "avx512vp2intersect": "avx512_vp2intersect",
        "avx512vpopcntdq": "avx512_vpopcntdq",
        "avxvnni": "avx_vnni",
        "bmi": "bmi1",
        "crc32": "sse4_2",
        "lzcnt": "abm",
        "pclmul": "pclmulqdq",
        "prfchw": "3dnowprefetch",
        "sahf": "lahf_lm",
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
    },
    "aarch64": {
        "complxnum": "fcma",
        "dotprod": "asimddp",
        "fp16fml": "asimdfhm",
        "fp8": "f8cvt",
        "fp8dot2": "f8dp2",
        "fp8dot4": "f8dp4",
        "fp8fma": "f8fma",
        "fptoint": "frint",
        "fullfp16": "asimdhp",
        "jsconv": "jscvt",
        "lse": "atomics",
        "rcpc": "lrcpc",
        "rcpc-immo": "ilrcpc",
        "rcpc3": "lrcpc3",
        "rdm": "asimdrdm",
        "sme-b16b16": "smeb16b16",
        "sme-f16f16": "smef16f16",
        "sme-f64f64": "smef64f64",
        "sme-i16i64": "smei16i64",
        "sve-b16b16": "sveb16b16",
        "sve-bitperm": "svebitperm",
        # A level of the architecture shows in the newest instructions of it that a compiler emits.
        "v8.1a": "asimdrdm",
        "v8.2a": "asimdrdm",
        "v8.3a": "lrcpc",
        "v8.4a": "ilrcpc",
        "v8.5a": "frint",
        "v8.6a": "i8mm",
        "v8.7a": "i8mm",
        "v8.8a": "mops",
        "v9a": "frint",
        "v9.1a": "i8mm",
        "v9.2a": "i8mm",
        "v9.3a": "mops",
    },
}


def without_harmless(architecture: str, features: Iterable[str]) -> set[str]:
    """Those of `features` whose absence could end in an illegal instruction. An unheard-of one counts."""
    return set(features) - set(_HARMLESS.get(architecture, "").split())


def shown_by_kernel(architecture: str, kernel_flags: Set[str]) -> set[str]:
    """The features, by LLVM's names, that these flags of /proc/cpuinfo prove."""
    return {feature for feature, flag in kernel_names(architecture).items() if flag in kernel_flags}


def kernel_names(architecture: str) -> Mapping[str, str]:
    same = {name: name for name in _SAME_NAME.get(architecture, "").split()}
    return same | _OTHER_NAME.get(architecture, {})
