"""All that the driver may ask of the back end. Its insides are in `workers.iree_backend`.

A build where nothing changed imports this, so whatever needs onnx is imported only when it is called.
That saves such a build about half a second.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from farm_runtime.bundle.precision import Precision
from farm_runtime.bundle.program import Program
from farm_runtime.bundle.segments import block_of, functions_of
from farm_runtime.bundle.target import Target
from workers.iree_backend.compile.probe import ProbeError
from workers.iree_backend.compile.targets import cpu_target, custom_target, gpu_target, host_target
from workers.iree_backend.compile.toolchain import identify
from workers.iree_backend.kernels import reach
from workers.iree_backend.link.program.cpu_check import needed_features
from workers.iree_backend.link.program.gate import CallGate
from workers.iree_backend.link.program.linker import link_text
from workers.iree_backend.mlir.tools import LinkError, compiler_release, serialise
from workers.messages.linking import LinkRequest

if TYPE_CHECKING:
    import onnx_ir as ir

    from passes.shapes import ShapeAnalysis
    from workers.messages.requests import Recipe

__all__ = [
    "LinkError",
    "ProbeError",
    "candidates",
    "compiler_release",
    "cpu_target",
    "custom_target",
    "gate_of",
    "gpu_target",
    "has_bfloats",
    "has_kernels",
    "host_target",
    "identify",
    "ladder",
    "link",
    "needed_features",
    "refusal",
    "takes_type",
]


def link(request: LinkRequest) -> bytes:
    """The variant's module. Raises LinkError."""
    functions, compounds = functions_of(block_of(request.program))
    gate = gate_of(request.program)
    return serialise(link_text(request.pieces, functions, compounds, target=request.target, gate=gate))


def gate_of(program: Program) -> CallGate | None:
    """What its module tests of each call by itself. Only a module with a `main` can be run without a session."""
    return CallGate.of(program) if program.is_whole else None


def refusal(node: "ir.Node", shapes: "ShapeAnalysis") -> str | None:
    """Why `node` cannot be compiled, or None if it is worth a try."""
    from workers.iree_backend.stages import refusing

    return refusing.refusal(node, shapes)


def takes_type(dtype: object) -> bool:
    """Whether compiled code can take and return tensors of this element type."""
    from workers.iree_backend.stages import refusing

    return dtype in refusing.HELD_TYPES


def has_bfloats(target: Target) -> bool:
    """Whether `precision=bf16` can do anything for it."""
    from workers.iree_backend.compile import recipes

    return recipes.has_bfloats(target)


def has_kernels(target: Target) -> bool:
    """Whether the farm has kernels of its own for it."""
    return reach.has_kernels(target.architecture, target.features)


def ladder(
    target: Target,
    ops: Collection[str],
    *,
    data_tiling: bool,
    extra: tuple[str, ...],
    precision: Precision = "exact",
) -> list["Recipe"]:
    """The recipes for a shard with these ops, from fast to gentle. Only the first may be of a lossy `precision`."""
    from workers.iree_backend.compile import recipes

    return recipes.ladder(target, ops, data_tiling=data_tiling, extra=extra, precision=precision)


def candidates(
    target: Target, ops: Collection[str], *, data_tiling: bool, extra: tuple[str, ...]
) -> list["Recipe"]:
    """The recipes that are worth timing on a shard with these ops."""
    from workers.iree_backend.compile import recipes

    return recipes.candidates(target, ops, data_tiling=data_tiling, extra=extra)
