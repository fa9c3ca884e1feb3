"""Takes a shard out of the ONNX and torch dialects without inferring the shapes that it already states.

The compiler's own front end infers shapes twice, and each time parses a library of shape functions. It also leaves
torch's dialect loaded, whose patterns every later clean-up collects again. Together that is a quarter of a compile.
"""

import contextlib
import io
import re
from collections.abc import Sequence

from iree.compiler import ir as mlir
from iree.compiler.passmanager import PassManager

from workers.iree_backend.mlir.contexts import new_context

FLAGS = ("--iree-input-type=none",)
"""For compiling what `in_core_dialects` returns."""

_FRONT_END_FLAGS = ("iree-torch-", "iree-input-type", "compile-from")
_DECOMPOSITION = re.compile(r"torch-decompose-complex-ops\{legal-ops=\{[^}]*\}\}")
_OPEN_TYPE = re.compile(r"!torch\.vtensor(?!<\[[\d,]*\],(?!unk))")
_SIMPLIFIED_TOO = re.compile(r"torch\.(?:operator|prim\.(?:If|Loop)|aten\.(?:append|insert|_set_item))\b")
"""The inference also works out branches and lists, and an op that stayed ONNX's needs the compiler's message."""


def is_worth_trying(text: str, flags: Sequence[str], *, all_kernels: bool) -> bool:
    if any(flag.lstrip("-").startswith(_FRONT_END_FLAGS) for flag in flags):
        return False
    return all_kernels or not _OPEN_TYPE.search(text)


def in_core_dialects(text: str, *, all_kernels: bool) -> bytes:
    """As MLIR's bytecode. Empty if lowering the ops fails, or leaves the inference something to do."""
    with new_context(), contextlib.suppress(mlir.MLIRError):
        module = mlir.Module.parse(text)
        # The compiler keeps some ops whole, to lower them itself.
        [decompose] = _DECOMPOSITION.findall(str(PassManager.parse("builtin.module(torch-to-iree)")))

        def run(passes: str) -> None:
            manager = PassManager.parse(f"builtin.module({passes})")
            manager.enable_verifier(not all_kernels)
            manager.run(module.operation)

        run(f"func.func(convert-torch-onnx-to-torch,{decompose},canonicalize)")
        if not all_kernels and _needs_inference(module):
            return b""
        run(f"func.func(torch-scalarize-shapes,canonicalize,{decompose},canonicalize),torch-to-iree")
        written = io.BytesIO()
        module.operation.write_bytecode(written)
        return written.getvalue()
    return b""


def _needs_inference(module: mlir.Module) -> bool:
    functions = "".join(
        op.get_asm(use_local_scope=True, assume_verified=True, large_elements_limit=0)
        for op in module.body
        if op.operation.name == "func.func"
    )
    return bool(_OPEN_TYPE.search(functions) or _SIMPLIFIED_TOO.search(functions))
