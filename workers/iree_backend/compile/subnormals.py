"""Keeps subnormal numbers, as onnxruntime does.

IREE's runtime sets its threads to flush them to zero, and has no switch for that. So every kernel for a CPU
begins by restoring the default floating-point mode, which also holds under the stock runtime.
"""

import re
from collections.abc import Sequence
from string import Template

from farm_runtime.bundle.target import Target

_PIPELINE = "--iree-preprocessing-pass-pipeline="
_DEFAULT_MODE = {
    "x86_64": "ldmxcsr 1f(%rip); jmp 2f; 1: .long 0x1f80; 2:",
    "aarch64": "msr fpcr, xzr",
}
_SCRIPT = Template("""\
!op = !transform.any_op
module attributes {transform.with_named_sequence} {
  util.func private @default_mode() {
    llvm.inline_asm has_side_effects "$instructions", "~{memory}" : () -> ()
    util.return
  }
  transform.named_sequence @__transform_main(%executable: !op {transform.readonly}) {
    %callee = transform.util.lookup_nearest_symbol_from_self @default_mode : !op
    %all = transform.structured.match ops{["hal.interface.binding.subspan"]} in %executable : (!op) -> !op
    %kernels = "transform.get_parent_op"(%all) <{deduplicate, op_name = "func.func"}> : (!op) -> !op
    transform.foreach %kernels : !op {
    ^kernel(%kernel: !op):
      %buffers = transform.structured.match ops{["hal.interface.binding.subspan"]} in %kernel : (!op) -> !op
      // Listed twice, since splitting a list of one crashes the compiler.
      %twice = transform.merge_handles %buffers, %buffers : !op
      %first, %rest = transform.split_handle %twice overflow_result = 1 : (!op) -> (!op, !op)
      transform.util.cast_and_call inline_call %callee before %first : (!op, !op) -> ()
    }
    transform.yield
  }
}
""")


def kept(target: Target, flags: Sequence[str]) -> tuple[str, ...]:
    """`flags`, and those that run the script. These name a file in the compiler's working folder: see `files`."""
    if not target.is_cpu or target.architecture not in _DEFAULT_MODE:
        return tuple(flags)
    # Loaded by a pass of its own, since IREE's interpreter deadlocks if it reads a script on several threads.
    passes = [f"transform-preload-library{{transform-library-paths={_file_name(target.architecture)}}}"]
    passes += [flag.removeprefix(_PIPELINE) for flag in flags if flag.startswith(_PIPELINE)][-1:]
    pipeline = ",".join(re.sub(r"^builtin\.module\((.*)\)$", r"\1", each) for each in passes)
    return (
        *(flag for flag in flags if not flag.startswith(_PIPELINE)),
        f"{_PIPELINE}builtin.module({pipeline})",
        "--iree-hal-preprocess-executables-with=builtin.module(transform-interpreter)",
    )


def files(flags: Sequence[str]) -> dict[str, bytes]:
    """What to put in the compiler's working folder for flags from `kept`."""
    return {
        _file_name(architecture): _SCRIPT.substitute(instructions=instructions).encode()
        for architecture, instructions in _DEFAULT_MODE.items()
        if any(_file_name(architecture) in flag for flag in flags)
    }


def _file_name(architecture: str) -> str:
    return f"keep_subnormals_{architecture}.mlir"
