"""The options that can fail a variant that could be built."""

from farm.manifest.options import Options
from farm.reporting.report import VariantReport
from farm_runtime.bundle.format import describe_variant
from farm_runtime.errors import FarmError

_LISTED = 5


def require_compiled(variant: VariantReport, options: Options) -> None:
    if options.fallback or not variant.fallbacks:
        return
    lines = [f'  "{each.node}" ({each.op}): {each.reason}' for each in variant.fallbacks[:_LISTED]]
    head = (
        f"fallback is off, and in {_name(variant)} {variant.fallback_nodes} of the nodes cannot be compiled:"
    )
    raise FarmError("\n".join([head, *lines, *(["  ..."] if len(variant.fallbacks) > _LISTED else [])]))


def require_memory(variant: VariantReport, options: Options) -> None:
    limit, memory = options.memory_limit, variant.memory
    if limit is None:
        return
    judged_by = "by estimate" if memory.allocated_bytes is None else "by IREE's allocations"
    needed = memory.estimated_peak_bytes if memory.allocated_bytes is None else memory.allocated_bytes
    if needed is None:
        raise FarmError(
            f"memory_limit cannot be judged for {_name(variant)}: its sizes depend on its inputs."
            " Bind its dims, or drop the limit"
        )
    if needed > limit:
        live = ", ".join(f'"{tensor.name}" {tensor.bytes:,}' for tensor in memory.live_at_peak[:_LISTED])
        raise FarmError(
            f"{_name(variant)} needs {needed:,} bytes for activations, {judged_by}, and memory_limit is"
            f" {limit:,}. The largest tensors at the peak: {live}"
        )


def _name(variant: VariantReport) -> str:
    return f"variant {describe_variant(variant.target, variant.dims)}"
