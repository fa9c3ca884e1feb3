"""Finds the shard's nodes that each kernel computes, from the locations that IREE keeps."""

import re
from collections.abc import Iterable
from pathlib import Path

from workers.iree_backend.mlir.locations import nodes_at
from workers.messages.results import Kernel

_FOLDER = "kernels"
FLAGS = (f"--iree-hal-dump-executable-sources-to={_FOLDER}", "--mlir-print-debuginfo")
"""They make the compiler leave each kernel's source in its working folder, and do not change the code."""

_EXPORT = re.compile(r'hal\.executable\.export (?:public )?@"?([\w$.]+)')
# Constants, empty tensors and fills are shared between nodes, and keep the location of just one.
_COMPUTING = re.compile(r"\b(?:linalg|iree_linalg_ext|math|arith)\.(?!constant|fill|index)[^\n]*")
_NAMED = re.compile(r"_n(\d+)(?=_|$)")


def with_fused_nodes(kernels: Iterable[Kernel], folder: Path) -> tuple[Kernel, ...]:
    """A kernel's call names one node, and its source all that were fused into it. Ours are named after theirs."""
    fused: dict[str, set[int]] = {}
    for file in (folder / _FOLDER).glob("*.mlir"):
        source = file.read_text(errors="replace")
        names = [name.removeprefix("main$async_") for name in _EXPORT.findall(source)]
        fused |= dict.fromkeys(names, nodes_at("".join(_COMPUTING.findall(source))))

    def nodes(kernel: Kernel) -> tuple[int, ...]:
        named = map(int, _NAMED.findall(kernel.name))
        return tuple(sorted({*kernel.nodes, *fused.get(kernel.name, ()), *named}))

    return tuple(kernel.model_copy(update={"nodes": nodes(kernel)}) for kernel in kernels)
