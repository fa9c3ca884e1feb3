"""What fails a variant that could be built, and what earns it a warning."""

from collections import Counter

from farm.events import Listener, Notice
from farm.manifest import Job
from farm.manifest.options import Options
from farm.reporting.report import VariantReport
from farm_runtime.errors import FarmError

_LISTED = 5


def require_compiled(variant: VariantReport, options: Options) -> None:
    if options.fallback or not variant.fallbacks:
        return
    causes_first = sorted(variant.fallbacks, key=lambda each: not each.is_cause)
    lines = [f'  "{each.node}" ({each.op}): {each.reason}' for each in causes_first[:_LISTED]]
    head = (
        f"fallback is off, and in variant {variant} {variant.fallback_nodes} of the nodes cannot be compiled:"
    )
    raise FarmError("\n".join([head, *lines, *(["  ..."] if len(variant.fallbacks) > _LISTED else [])]))


def warn_if_mostly_fallback(job: Job, variant: VariantReport, listener: Listener) -> None:
    if not job.options.fallback or 2 * variant.fallback_nodes <= variant.nodes:
        return
    causes = [each for each in variant.fallbacks if each.is_cause]
    if not causes:  # The last resort, which has given its own warning.
        return
    ops = [op for op, _ in Counter(each.op for each in causes).most_common()]
    reason = next(each.reason for each in causes if each.op == ops[0]).partition("\n")[0]
    others = f", and of {', '.join(ops[1:_LISTED])}{', ...' * (len(ops) > _LISTED)}" if ops[1:] else ""
    message = (
        f"{job.name}: in variant {variant}, {variant.fallback_nodes:,} of {variant.nodes:,} nodes run on"
        f" onnxruntime, because of {ops[0]} ({reason}){others}"
    )
    listener(Notice(message, is_warning=True))


def require_memory(variant: VariantReport, options: Options) -> None:
    limit, memory = options.memory_limit, variant.memory
    if limit is None:
        return
    judged_by = "by estimate" if memory.allocated_bytes is None else "by IREE's allocations"
    needed = memory.estimated_peak_bytes if memory.allocated_bytes is None else memory.allocated_bytes
    if needed is None:
        raise FarmError(
            f"memory_limit cannot be judged for variant {variant}: its sizes depend on its inputs."
            " Bind its dims, or drop the limit"
        )
    if needed > limit:
        live = ", ".join(f'"{tensor.name}" {tensor.bytes:,}' for tensor in memory.live_at_peak[:_LISTED])
        raise FarmError(
            f"variant {variant} needs {needed:,} bytes for activations, {judged_by}, and memory_limit is"
            f" {limit:,}. The largest tensors at the peak: {live}"
        )
