"""Looks over a shard's kernels for a GPU, once IREE has chosen how to tile each and before it writes their code.

IREE gets some of them wrong on every device, which a stand-in for a CPU cannot show. They are mended or refused here.
"""

import math
import re

from iree.compiler import ir as mlir

from workers.iree_backend.compile.gpu_races import mend_races
from workers.iree_backend.link.piece.operations import nested
from workers.iree_backend.mlir.contexts import new_context
from workers.iree_backend.mlir.locations import nodes_at

PAUSING, RESUMING = (f"--compile-{end}=executable-configurations" for end in ("to", "from"))

_WORD_BITS = 32
_NARROW = {"f16": ("fp16", 16), "bf16": ("int16", 16), "i16": ("int16", 16), "i8": ("int8", 8)}
"""The type that IREE computes each in, and its bits."""
_ELEMENT = re.compile(rf"(?:^|<)((?:[\d?]+x)*)({'|'.join(_NARROW)})\b")
_EXACT_IN_WORDS = {"arith.constant", "arith.select", "arith.trunci", "arith.extui", "arith.extsi"}


def mended(bytecode: bytes) -> str:
    """Of a module whose compile was paused. Raises NotImplementedError for a kernel that would still be wrong."""
    with new_context():
        module = mlir.Module.parse(bytecode)
        for variant in nested(module.operation, "hal.executable.variant"):
            abilities = set(re.findall(r"\w+", str(variant.attributes["target"])))
            for kernel in nested(variant, "func.func"):
                if lack := next(filter(None, (_lack_for(op, abilities) for op in nested(kernel))), None):
                    raise NotImplementedError(f"its code would be wrong for {lack}{_origin(kernel, module)}")
                mend_races(kernel)
        return str(module.operation.get_asm(enable_debug_info=True))


def is_mended(text: str) -> bool:
    return "hal.executable.variant" in text


def _origin(kernel: mlir.Operation, module: mlir.Module) -> str:
    """As IREE's own errors name a node. Once a kernel's source is dumped, only its calls still know one."""
    name = kernel.attributes["sym_name"].value
    calls = nested(module.operation, "stream.cmd.dispatch")
    places = (str(call.location) for call in calls if name in str(call.attributes["entry_points"]))
    return "".join(f', at loc("n{node}")' for node in sorted(nodes_at("".join(places)))[:1])


def _lack_for(op: mlir.Operation, abilities: set[str]) -> str | None:
    """IREE holds a narrow type that the target lacks in 32 bits."""
    is_binding = op.name == "hal.interface.binding.subspan"
    may_overflow = op.name.startswith(("arith.", "math.")) and op.name not in _EXACT_IN_WORDS
    for found in filter(None, (_ELEMENT.search(str(value.type)) for value in (*op.operands, *op.results))):
        element, dims = found[2], map(int, re.findall(r"\d+", found[1]))
        computed_as, bits = _NARROW[element]
        is_computed, is_stored = computed_as in abilities, f"b{bits}" in abilities
        if element == "f16" and not (is_computed and is_stored):  # It reads the same bytes as float32.
            return "float16, which the target lacks"
        if is_binding and not is_stored and math.prod(dims) * bits % _WORD_BITS:  # It reaches past their end.
            return f"{bits}-bit elements that may not fill whole words, since the target stores only words"
        if may_overflow and element[0] == "i" and not is_computed:  # Its results do not wrap around.
            return f"arithmetic on {bits}-bit integers, which the target lacks"
    return None
