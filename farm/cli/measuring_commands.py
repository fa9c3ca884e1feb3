"""The commands that measure a bundle."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from farm.cli.flags import Bundle, Json, MovedModel, OneSizeDims, OneTarget, single_sizes
from farm.cli.streams import show_result
from farm.reporting.text import counted, duration, listed_shapes, size

if TYPE_CHECKING:
    from farm.measuring.bench import Measured, VariantBench
    from farm.measuring.profile import ClusterTime, VariantProfile

Input = Annotated[
    str | None, Option("--input", "-i", metavar="IN.npz", help="The inputs; without them, generated ones.")
]
Threads = Annotated[int | None, Option("--threads", metavar="N", min=1, help="The most threads for a call.")]
_MOST_OPS = 6
_LONGEST_NAME = 48


def bench(
    bundle: Bundle,
    inputs: Input = None,
    dim: OneSizeDims = None,
    target: OneTarget = None,
    threads: Threads = None,
    model: MovedModel = None,
    seconds: Annotated[
        float, Option("--seconds", metavar="S", min=0, help="How long to time each side, for each variant.")
    ] = 3.0,
    as_json: Json = False,
) -> None:
    """Time a bundle beside onnxruntime on its source model."""
    from farm.measuring.bench import bench_bundle
    from farm.output.store import local_bundle

    with local_bundle(bundle) as path:
        result = bench_bundle(
            path,
            sample=inputs,
            dims=single_sizes(dim),
            target=target,
            model=model,
            threads=threads,
            seconds=seconds,
        )
    show_result(result, as_json, (line for variant in result.variants for line in _compared(variant)))


def profile(
    bundle: Bundle,
    inputs: Input = None,
    dim: OneSizeDims = None,
    target: OneTarget = None,
    threads: Threads = None,
    calls: Annotated[int, Option("--calls", metavar="N", min=1, help="How many calls to record.")] = 7,
    top: Annotated[int, Option("--top", metavar="N", min=1, help="How many rows each table shows.")] = 20,
    as_json: Json = False,
) -> None:
    """Show where a call's time goes, by cluster and by kernel."""
    from farm.measuring.profile import profile_bundle
    from farm.output.store import local_bundle

    with local_bundle(bundle) as path:
        result = profile_bundle(
            path, sample=inputs, dims=single_sizes(dim), target=target, threads=threads, calls=calls
        )
    show_result(
        result,
        as_json,
        (line for variant in result.variants for line in _profiled(variant, result.threads, top)),
    )


def _compared(result: "VariantBench") -> Iterator[str]:
    def row(name: str, side: "Measured") -> list[str]:
        return [
            name,
            duration(side.median_seconds),
            f"{duration(side.p10_seconds)} to {duration(side.p90_seconds)}",
            f"{side.calls:,}",
            duration(side.first_answer_seconds),
            *map(size, (side.peak_memory_bytes, side.memory_bytes, side.private_memory_bytes)),
        ]

    yield _heading(result.variant, result.input_shapes)
    headings = ["", "median", "10% to 90%", "calls", "first answer", "peak memory", "resident", "private"]
    yield from _table(
        [headings, row("bundle", result.bundle), row("onnxruntime", result.onnxruntime)], "<>>>>>>>"
    )
    low, high = result.ratio_range
    yield f"  the bundle takes {result.ratio:.2f} of onnxruntime's time ({low:.2f} to {high:.2f} over the turns)"


def _profiled(result: "VariantProfile", threads: int, top: int) -> Iterator[str]:
    def spent(seconds: float) -> list[str]:
        return [duration(seconds), f"{seconds / (result.seconds or 1):.1%}"]

    yield _heading(result.variant, result.input_shapes)
    yield (
        f"  a call takes {duration(result.seconds)} on {counted(threads, 'thread')}:"
        f" {duration(result.between_kernels_seconds)} of it between kernels,"
        f" and {duration(result.fallback_seconds)} on onnxruntime"
    )
    alike: dict[str | int, list[ClusterTime]] = {}
    for cluster in result.clusters:
        alike.setdefault(cluster.shard or cluster.cluster, []).append(cluster)
    clusters = [
        [
            *spent(sum(each.seconds for each in uses)),
            (uses[0].shard or "onnxruntime")[:12],
            _numbers([each.cluster for each in uses]),
            _ops(uses[0].ops),
        ]
        for uses in sorted(alike.values(), key=lambda uses: -sum(each.seconds for each in uses))
    ]
    kernels = [
        [
            *spent(each.seconds),
            str(each.runs),
            f"{each.cpu_seconds / (each.seconds or 1):.1f}",
            each.shard[:12],
            _shortened(each.name),
            _ops(each.ops),
        ]
        for each in result.kernels
    ]
    for headings, rows, alignment in (
        (["time", "share", "shard", "clusters", "ops"], clusters, ">><<<"),
        (["time", "share", "runs", "cores", "shard", "kernel", "ops"], kernels, ">>>><<<"),
    ):
        if rows:
            yield ""
            yield from _table([headings, *rows[:top]], alignment)
        if len(rows) > top:
            yield f"  and {len(rows) - top:,} more; see --top or --json"


def _heading(variant: str, shapes: Mapping[str, Sequence[int]]) -> str:
    return f"{variant}: {listed_shapes(shapes)}"


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[3 - half :]}"


def _numbers(numbers: Sequence[int]) -> str:
    return (
        ", ".join(map(str, numbers))
        if len(numbers) < 4
        else f"{numbers[0]} ... {numbers[-1]} ({len(numbers)})"
    )


def _ops(ops: Mapping[str, int]) -> str:
    listed = [op if count == 1 else f"{count} {op}" for op, count in ops.items()]
    return ", ".join(listed[:_MOST_OPS]) + (", ..." if len(listed) > _MOST_OPS else "")


def _table(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True))
        yield f"  {'  '.join(cells)}".rstrip()
