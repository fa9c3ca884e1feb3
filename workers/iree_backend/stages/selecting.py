"""Offers each node to the kernels, and then keeps the kernels and the nodes that the shard's outputs need."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from passes.graph.edges import operands
from passes.shapes import ShapeAnalysis, Symbol
from workers.iree_backend.kernels.families.kernel import CpuKernel, Sealed
from workers.iree_backend.kernels.families.rows import RowKernel
from workers.iree_backend.kernels.selection.planner import KernelPlanner, NarrowedProduct
from workers.iree_backend.kernels.writing.terms import Term, load, walk
from workers.iree_backend.kernels.writing.views import Buffer, UnfitError, View
from workers.iree_backend.ops import entry_of
from workers.iree_backend.ways.kernels import KernelSite, KernelWay, Knowledge, follows_kernel


@dataclass(frozen=True)
class Selected:
    kernels: list[CpuKernel]
    handed_over: dict[ir.Value, View]
    """The values that a kernel makes, and that IREE's code or the caller reads."""
    kept: set[ir.Node]
    narrowed: list[NarrowedProduct]


def select(graph: ir.Graph, inputs: int, shapes: ShapeAnalysis, planner: KernelPlanner) -> Selected:
    """The graph's inputs past the first `inputs` are weights."""
    known = Knowledge(shapes, planner, entry_of)
    for place, value in enumerate((*graph.inputs, *graph.initializers.values())):
        known.give(value, -1, place >= inputs)
    computed: dict[ir.Value, View] = {}
    for node in graph:
        planner.node = node.name or ""
        try:
            results = _described(KernelSite(node, known))
        except UnfitError:
            known.leave(node)
            continue
        for value, result in zip(node.outputs, results, strict=False):
            if (
                value.is_graph_output()
                and isinstance(result, Term)
                and (view := result.view)
                and view.is_whole
            ):
                is_unnamed = view.buffer.source is None and all(
                    view.buffer is not v.buffer for v in computed.values()
                )
                computed |= {value: view} if is_unnamed else {}
            known.terms[value] = load(result) if isinstance(result, View) else result
            computed |= {value: result} if isinstance(result, View) else {}
    return _needed(graph, planner, computed)


def _described(site: KernelSite) -> list[View | Term]:
    site.result_shape, site.result_type  # noqa: B018  (They raise, for what no kernel can hold.)
    results = site.entry.attempt(KernelWay, site)
    if (
        isinstance(results, Term)
        and results.operands
        and site.result.is_graph_output()
        and follows_kernel(results)
    ):
        return [site.planner.compute(results, site.result_shape, order=range(len(site.result_shape)))]
    return [results] if isinstance(results, View | Term) else list(results)


def _needed(graph: ir.Graph, planner: KernelPlanner, computed: dict[ir.Value, View]) -> Selected:
    kernels = planner.kernels
    seen: set[ir.Value | Buffer] = set()
    waiting: list[ir.Value | Buffer] = list(graph.outputs)
    kept = set()
    while waiting:
        if (item := waiting.pop()) in seen:
            continue
        seen.add(item)
        if isinstance(item, Buffer):
            waiting += [item.source] if item.source else _reads(kernels[item.level], item)
        elif item in computed:
            waiting.append(computed[item].buffer)
        elif (node := item.producer()) is not None:
            kept.add(node)
            waiting += operands(node)
    for kernel in kernels:
        used = set(walk(term for result, term in kernel.results.items() if result in seen))
        kernel.nodes = list(
            dict.fromkeys(result.maker for result, term in kernel.results.items() if term in used)
        )
        kernel.results = {result: term for result, term in kernel.results.items() if result in seen}
        if isinstance(kernel, RowKernel):
            kernel.lengthen_rows()
    handed_over = {value: view for value, view in computed.items() if value in seen}
    narrowed = [each for each in planner.narrowed if each.codes in seen]
    live = _with_makers([kernel for kernel in kernels if kernel.results], handed_over.values())
    return Selected(live, handed_over, kept, narrowed)


def _with_makers(kernels: list[CpuKernel], handed_over: Iterable[View]) -> list[CpuKernel]:
    """Offers each kernel, from the last, those whose one result nothing else reads."""
    readers = Counter(view.buffer for view in handed_over)
    readers.update(buffer for kernel in kernels for buffer in {view.buffer for view in kernel.views()})
    makers = {
        result: kernel
        for kernel in kernels
        for result in kernel.results
        if len(kernel.results) == readers[result] == 1 and not result.is_constant
    }
    joined: list[CpuKernel] = []
    taken: set[Buffer] = set()
    for kernel in reversed(kernels):
        if taken.isdisjoint(kernel.results):
            joined.append(whole := kernel.with_maker(makers))
            taken.update(whole.maker.results if whole.maker else ())
    return joined[::-1]


def _reads(kernel: CpuKernel, result: Buffer) -> Iterator[ir.Value | Buffer]:
    yield from (view.buffer for term in (*kernel.operands(), kernel.results[result]) for view in term.views())
    yield from kernel.results if isinstance(kernel, Sealed) else ()
    yield from (symbol.source for symbol in symbols_of(kernel) if symbol.source)


def symbols_of(kernel: CpuKernel) -> list[Symbol]:
    return list(dict.fromkeys(symbol for size in kernel.sizes() for symbol in size.symbols()))
