"""LLVM's names for CPU features: those that matter, and the names under which systems report Arm's."""

import re
from collections.abc import Iterable, Set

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
_SAME_NAME = "bf16 cssc faminmax flagm hbc i8mm lut sha3 sme sme2 sme2p1 sve sve2 sve2p1"
_ARM_FLAGS = {name: name for name in _SAME_NAME.split()} | {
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
}
"""Linux's flag for each. An x86-64 CPU is asked directly."""
_FLAGS_OF_MACOS = {
    "dotprod": "asimddp",
    "fhm": "asimdfhm",
    "fp16": "asimdhp",
    "frintts": "frint",
    "lrcpc2": "ilrcpc",
    "lse": "atomics",
    "rdm": "asimdrdm",
}
"""macOS uses Arm's own names. The others differ from Linux's only in case and underscores."""


def without_harmless(architecture: str, features: Iterable[str]) -> set[str]:
    """Those of `features` whose absence could end in an illegal instruction. An unheard-of one counts."""
    return set(features) - set(_HARMLESS.get(architecture, "").split())


def shown_by_arm_flags(flags: Set[str]) -> set[str]:
    """The features, by LLVM's names, that these flags of /proc/cpuinfo prove."""
    return {feature for feature, flag in _ARM_FLAGS.items() if flag in flags}


def flags_in_sysctl(listing: str) -> set[str]:
    """Linux's flags for what macOS says under `hw.optional.arm`."""
    names = (name.lower().replace("_", "") for name in re.findall(r"\.FEAT_(\w+): 1$", listing, re.MULTILINE))
    return {_FLAGS_OF_MACOS.get(name, name) for name in names}
