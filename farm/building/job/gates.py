"""What fails a variant that could be built."""

import fnmatch
from collections import Counter
from collections.abc import Iterator, Sequence

from farm.manifest import Expect
from farm.manifest.options import Options
from farm.reporting.report import Gate, Latency, VariantReport, unmeasured
from farm.reporting.text import beside, counted, duration, listed_counts, listed_shapes
from farm_runtime.errors import FarmError

_LISTED = 5
_MOST_MISSES = 20


def require_gates(variants: Sequence[VariantReport]) -> None:
    missed = [
        f"variant {variant} {gate}" for variant in variants for gate in variant.gates if not gate.passed
    ]
    if len(missed) == 1:
        raise FarmError(missed[0])
    if missed:
        more = [f"and {len(missed) - _MOST_MISSES:,} more, in the report"] * (len(missed) > _MOST_MISSES)
        raise FarmError("\n  ".join([f"it misses {len(missed):,} gates:", *missed[:_MOST_MISSES], *more]))


def fallback_gates(variant: VariantReport, expect: Expect) -> Iterator[Gate]:
    """In a plan, a shard that is still to be compiled may add fallback nodes, so only a miss is sure."""
    is_final = all(shard.origin != "pending" for shard in variant.shards)
    return (gate for gate in _fallback_gates(variant, expect) if is_final or not gate.passed)


def _fallback_gates(variant: VariantReport, expect: Expect) -> Iterator[Gate]:
    ops = [each.op for each in variant.fallbacks]
    if (most := expect.max_fallback_nodes) is not None:
        detail = f"{_on_onnxruntime(ops)}, and the limit is {most:,}"
        yield Gate(gate="max_fallback_nodes", passed=variant.fallback_nodes <= most, detail=detail)
    if (allowed := expect.allowed_fallback_ops) is not None:
        others = [op for op in ops if not any(fnmatch.fnmatchcase(op.lower(), a.lower()) for a in allowed)]
        rule = f"only {', '.join(allowed)} may" if allowed else "no op may"
        detail = f"{_on_onnxruntime(others or ops)}, and {rule}"
        yield Gate(gate="allowed_fallback_ops", passed=not others, detail=detail)


def _on_onnxruntime(ops: Sequence[str]) -> str:
    which = f" ({listed_counts(Counter(ops))})" if ops else ""
    return f"{counted(len(ops), 'node')} {'falls' if len(ops) == 1 else 'fall'} back{which}"


def latency_gates(latency: Latency | None, obstacle: str, expect: Expect) -> Iterator[Gate]:
    """`obstacle` is why the variant, or else onnxruntime, was not timed."""
    if latency is None:
        yield from unmeasured(expect.latency_gates, obstacle)
        return
    how = f"on {counted(latency.threads, 'thread')}, for {listed_shapes(latency.input_shapes)}"
    ours = latency.seconds * 1e3
    if (most := expect.max_latency_ms) is not None:
        detail = f"a call takes {beside(ours, most)} ms, and the limit is {most:.15g} ms ({how})"
        yield Gate(gate="max_latency_ms", passed=ours <= most, detail=detail)
    if (most := expect.max_latency_ratio) is None:
        return
    if latency.onnxruntime_seconds is None:
        yield from unmeasured(["max_latency_ratio"], obstacle)
        return
    ratio = latency.seconds / latency.onnxruntime_seconds
    detail = (
        f"a call takes {beside(ratio, most)} times as long as on onnxruntime, and the limit is {most:.15g}"
        f" ({duration(latency.seconds)} against {duration(latency.onnxruntime_seconds)}, {how})"
    )
    yield Gate(gate="max_latency_ratio", passed=ratio <= most, detail=detail)


def require_fit(variants: Sequence[VariantReport], options: Options) -> None:
    """By the options, which need no bundle to be judged."""
    for variant in variants:
        _require_compiled(variant, options)
        _require_memory(variant, options)


def _require_compiled(variant: VariantReport, options: Options) -> None:
    if options.fallback or not variant.fallbacks:
        return
    causes_first = sorted(variant.fallbacks, key=lambda each: not each.is_cause)
    lines = [f'  "{each.node}" ({each.op}): {each.reason}' for each in causes_first[:_LISTED]]
    head = (
        f"fallback is off, and in variant {variant} {variant.fallback_nodes} of the nodes cannot be compiled:"
    )
    raise FarmError("\n".join([head, *lines, *(["  ..."] if len(variant.fallbacks) > _LISTED else [])]))


def _require_memory(variant: VariantReport, options: Options) -> None:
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
