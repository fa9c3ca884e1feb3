"""Writes down a variant's plan."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from farm_runtime.bundle.control import Body, Control, Order, within
from passes.needs.agreements import are_over
from passes.needs.origins import table_lengths
from passes.opsets.randomness import is_seed
from passes.shapes import Expr, Unknown
from passes.shards import Use
from workers import backend
from workers.planning.cutting.placed import Entered, Placement
from workers.planning.merging.assuming import Assuming
from workers.planning.merging.controls import ControlWriter
from workers.planning.merging.numbering import Numbering
from workers.planning.merging.steps import direct_predecessors, placed_nodes, predecessors
from workers.planning.plan import Peak, PlannedStep, Terminal, VariantPlan
from workers.planning.preparing.pins import pin_of
from workers.planning.preparing.prepare import VariantGraph


class Wiring:
    def __init__(self, prepared: VariantGraph, items: Sequence[Placement | Entered]) -> None:
        self._prepared, self._model, self._shapes = prepared, prepared.model, prepared.shapes
        self._items = items
        self._placed = [each for each in items if isinstance(each, Placement)]
        entered = [each for each in items if isinstance(each, Entered)]
        regions = [(each, region) for each in entered for region in each.regions]
        self._bodies = {region.graph: number for number, (_, region) in enumerate(regions)}
        self._where: dict[ir.Graph | None, str] = {
            region.graph: f"; in {region.where}, which is cut inside because {each.why}"
            for each, region in regions
        }
        self._numbering = Numbering()
        self._assuming = Assuming(prepared, self._numbering, self._bodies)

    def plan(self, peak: Peak) -> VariantPlan:
        graph, placed, numbering = self._model.graph, self._placed, self._numbering
        lengths = table_lengths(graph, self._shapes)
        after = predecessors(self._items)
        inputs = tuple(self._input(value, lengths.get(value)) for value in graph.inputs)
        steps = tuple(map(self._step, placed, after, direct_predecessors(after)))
        order = self._order(graph) if self._bodies else None
        outputs = tuple(self._output(value) for value in graph.outputs)
        sizes = self._assuming.sizes(placed)
        ends_fit = all(backend.takes_type(self._shapes.dtype(v)) for v in (*graph.inputs, *graph.outputs))
        controls_fit = all(isinstance(item, int) or item.is_plain for item in within(order or ()))
        return VariantPlan(
            values=tuple((value.name or "", self._dtype(value)) for value in numbering.values),
            constants=tuple(numbering.constants),
            inputs=inputs,
            outputs=outputs,
            steps=steps,
            order=order,
            shards=numbering.shards,
            is_all_compiled=ends_fit and controls_fit and not any(each.outside for each in placed),
            symbols=self._assuming.symbols,
            input_symbols=self._input_symbols(),
            sizes=sizes,
            peak=peak,
            reproducers={
                f"{item.reproducer_name}/{name}": content
                for each in placed
                for item in each.outside
                for name, content in item.reproducer.items()
            },
        )

    def _input_symbols(self) -> dict[str, tuple[int, int]]:
        found: dict[str, tuple[int, int]] = {}
        for value in self._model.graph.inputs:
            shape = self._shapes.shape(value)
            for axis, dim in enumerate(() if isinstance(shape, Unknown) else shape):
                if symbol := dim.singleton():
                    found.setdefault(symbol.name, (self._numbering.number(value), axis))
        return found

    def _shard_symbols(self, use: Use) -> dict[str, str]:
        if not self._prepared.dynamic_inputs:
            return {}
        assumed = self._prepared.equalities(use.nodes)
        return self._shapes.renamed_symbols([*use.inputs, *use.outputs], assumed)

    def _order(self, main: ir.Graph) -> Order:
        writer, steps = ControlWriter(self._shapes, self._numbering.number), itertools.count()
        held: dict[ir.Graph | None, list[Placement | Entered]] = {}
        for item in self._items:
            held.setdefault((item.node if isinstance(item, Entered) else item.use.nodes[0]).graph, []).append(
                item
            )

        def written(item: Placement | Entered) -> int | Control:
            if isinstance(item, Placement):
                return next(steps)
            graphs = [region.graph for region in item.regions]
            return writer.write(
                item, [Body(number=self._bodies[each], order=listed(each)) for each in graphs]
            )

        def listed(graph: ir.Graph) -> Order:
            return tuple(map(written, held.get(graph, ())))

        return listed(main)

    def _dtype(self, value: ir.Value) -> str:
        dtype = self._shapes.dtype(value)
        return "" if isinstance(dtype, Unknown) else dtype.numpy().name

    def _input(self, value: ir.Value, table_length: int | None) -> Terminal:
        default = self._numbering.parameter(value) if value.is_initializer() else None
        terminal = input_terminal(value, self._numbering.number(value), default)
        terminal = terminal.model_copy(update={"table_length": table_length})
        if (declared := self._prepared.branch_inputs.declared.get(value)) is None:
            return terminal
        return terminal.model_copy(update={"shape": tuple(map(_declared, declared)), "is_conditional": True})

    def _output(self, value: ir.Value) -> Terminal:
        dtype, shape = self._shapes.dtype(value), self._shapes.shape(value)
        return Terminal(
            value=self._numbering.number(value),
            type=_type(value.type if isinstance(dtype, Unknown) else ir.TensorType(dtype)),
            shape=None if isinstance(shape, Unknown) else tuple(map(_inferred, shape)),
        )

    def _step(self, placed: Placement, after: tuple[int, ...], directly: tuple[int, ...]) -> PlannedStep:
        shapes = map(self._shapes.shape, placed.use.inputs if placed.part else ())
        dims = dict.fromkeys(dim for shape in shapes if not isinstance(shape, Unknown) for dim in shape)
        inputs = self._prepared.dynamic_inputs
        doubtful = {dim: are_over([dim], inputs) for dim in dims if not dim.is_known_not(0)}
        return PlannedStep(
            call=self._numbering.call(placed.use),
            is_compiled=placed.part is not None,
            nodes=placed_nodes(placed, self._shapes, self._where.get(placed.use.nodes[0].graph, "")),
            after=after,
            directly_after=directly,
            dims_that_may_be_zero=tuple(self._assuming.written(dim) for dim in doubtful if doubtful[dim]),
            may_be_empty_unforeseen=not all(doubtful.values()),
            symbols=self._shard_symbols(placed.use) if placed.part else {},
        )


def input_terminal(value: ir.Value, number: int, default: int | None) -> Terminal:
    dims = None if value.shape is None else tuple(map(_declared, value.shape))
    terminal = Terminal(
        value=number, type=_type(value.type), shape=dims, default=default, is_seed=is_seed(value)
    )
    if (pin := pin_of(value)) is None:
        return terminal
    return terminal.model_copy(update={"pinned": pin.value, "is_default_pinned": pin.is_default})


def _inferred(dim: Expr) -> int | str | None:
    """An input's dim keeps the model's spelling, which formulas cannot always use."""
    symbol = dim.singleton()
    if symbol and symbol.kind == "shape" and symbol.source and symbol.source.is_graph_input():
        declared = _declared(symbol.source.shape[symbol.index]) if symbol.source.shape else None
        return declared if isinstance(declared, str) else str(dim)
    return str(dim) if dim.constant is None else dim.constant


def _declared(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in (None, "", "?") else str(dim.value)


def _type(declared: ir.TypeProtocol | None) -> str:
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        return (
            f"{'seq' if isinstance(declared, ir.SequenceType) else 'optional'}({_type(declared.elem_type)})"
        )
    return "" if declared is None else f"tensor({str(declared.dtype).lower()})"
