"""Writes down a variant's plan."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from farm_runtime.bundle.control import Body, Control, Order, within
from farm_runtime.bundle.program import Guards, Port, Program, ProgramValue
from farm_runtime.bundle.step import ProgramStep
from passes.needs.agreements import are_over
from passes.needs.origins import table_lengths
from passes.ops import Trait, record_of
from passes.opsets.randomness import is_seed
from passes.shapes import Expr, Unknown
from passes.shards import Use
from workers import backend
from workers.planning.cutting.placed import Entered, PlacedStep
from workers.planning.merging.assuming import Assuming
from workers.planning.merging.controls import ControlWriter
from workers.planning.merging.numbering import Numbering
from workers.planning.merging.steps import direct_predecessors, placed_nodes, predecessors
from workers.planning.plan import Peak, Plan, StepNotes, nonzero_dims
from workers.planning.preparing.pins import pin_of
from workers.planning.preparing.prepare import VariantGraph


class Wiring:
    def __init__(self, prepared: VariantGraph, items: Sequence[PlacedStep | Entered]) -> None:
        self._prepared, self._model, self._shapes = prepared, prepared.model, prepared.shapes
        self._items = items
        self._placed = [each for each in items if isinstance(each, PlacedStep)]
        entered = [each for each in items if isinstance(each, Entered)]
        regions = [(each, region) for each in entered for region in each.regions]
        self._bodies = {region.graph: number for number, (_, region) in enumerate(regions)}
        self._where: dict[ir.Graph | None, str] = {
            region.graph: f"; in {region.where}, which is cut inside because {each.why}"
            for each, region in regions
        }
        self._numbering = Numbering()
        self._assuming = Assuming(prepared, self._numbering, self._bodies)

    def plan(self, peak: Peak) -> Plan:
        placed, after = self._placed, predecessors(self._items)
        graph = self._model.graph
        lengths = table_lengths(graph, self._shapes)
        inputs = tuple(self._input(value, lengths.get(value)) for value in graph.inputs)
        steps = tuple(map(self._numbering.step, placed))
        notes = tuple(map(self._notes, placed, after, direct_predecessors(after)))
        return Plan(
            program=self._program(inputs, steps, notes),
            notes=notes,
            constants=tuple(self._numbering.constants),
            shards=self._numbering.shards,
            input_symbols=self._input_symbols(),
            peak=peak,
            reproducers={
                f"{item.reproducer_name}/{name}": content
                for each in placed
                for item in each.outside
                for name, content in item.reproducer.items()
            },
        )

    def _program(
        self, inputs: tuple[Port, ...], steps: tuple[ProgramStep, ...], notes: Sequence[StepNotes]
    ) -> Program:
        """It has a guard for all that the code which was chosen takes for granted."""
        graph = self._model.graph
        order = self._order(graph) if self._bodies else None
        outputs = tuple(self._output(value) for value in graph.outputs)
        sizes = self._assuming.sizes(self._placed)
        watched = tuple(
            number
            for number, (step, placed) in enumerate(zip(steps, self._placed, strict=True))
            if not (step.handles_empty or all(self._may_be_zero(placed).values()))
        )
        ends_fit = all(backend.takes_type(self._shapes.dtype(v)) for v in (*graph.inputs, *graph.outputs))
        controls_fit = all(isinstance(item, int) or item.is_plain for item in within(order or ()))
        return Program(
            values=tuple(
                ProgramValue(name=v.name or "", dtype=self._dtype(v)) for v in self._numbering.values
            ),
            inputs=inputs,
            outputs=outputs,
            steps=steps,
            guards=Guards(
                symbols=self._assuming.symbols,
                sizes=sizes,
                nonzero=nonzero_dims(steps, notes),
                watched=watched,
            ),
            is_whole=ends_fit and controls_fit and all(step.is_compiled for step in steps),
            order=order,
            padding=self._prepared.padding,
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
        held: dict[ir.Graph | None, list[PlacedStep | Entered]] = {}
        for item in self._items:
            held.setdefault((item.node if isinstance(item, Entered) else item.use.nodes[0]).graph, []).append(
                item
            )

        def written(item: PlacedStep | Entered) -> int | Control:
            if isinstance(item, PlacedStep):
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

    def _input(self, value: ir.Value, table_length: int | None) -> Port:
        default = self._numbering.parameter(value) if value.is_initializer() else None
        port = input_port(value, self._numbering.number(value), default)
        port = port.model_copy(update={"table_length": table_length})
        if (declared := self._prepared.branch_inputs.declared.get(value)) is None:
            return port
        return port.model_copy(update={"shape": tuple(map(_declared, declared)), "is_conditional": True})

    def _output(self, value: ir.Value) -> Port:
        dtype, shape = self._shapes.dtype(value), self._shapes.shape(value)
        return Port(
            value=self._numbering.number(value),
            name=value.name or "",
            type=_type(value.type if isinstance(dtype, Unknown) else ir.TensorType(dtype)),
            shape=None if isinstance(shape, Unknown) else tuple(map(_inferred, shape)),
        )

    def _notes(self, placed: PlacedStep, after: tuple[int, ...], directly: tuple[int, ...]) -> StepNotes:
        foreseen = (dim for dim, is_foreseen in self._may_be_zero(placed).items() if is_foreseen)
        return StepNotes(
            nodes=placed_nodes(placed, self._shapes, self._where.get(placed.use.nodes[0].graph, "")),
            after=after,
            directly_after=directly,
            dims_that_may_be_zero=tuple(map(self._assuming.written, foreseen)),
            symbols=self._shard_symbols(placed.use) if placed.part else {},
            convolves=any(record_of(node).has(Trait.CONVOLVES) for node in placed.use.nodes),
        )

    def _may_be_zero(self, placed: PlacedStep) -> dict[Expr, bool]:
        """Those dims of a compiled step's inputs, each with whether the model's inputs decide it, or only the run."""
        shapes = map(self._shapes.shape, placed.use.inputs if placed.part else ())
        dims = dict.fromkeys(dim for shape in shapes if not isinstance(shape, Unknown) for dim in shape)
        return {
            dim: are_over([dim], self._prepared.dynamic_inputs) for dim in dims if not dim.is_known_not(0)
        }


def input_port(value: ir.Value, number: int, default: int | None) -> Port:
    dims = None if value.shape is None else tuple(map(_declared, value.shape))
    port = Port(
        value=number,
        name=value.name or "",
        type=_type(value.type),
        shape=dims,
        default=default,
        is_seed=is_seed(value),
    )
    if (pin := pin_of(value)) is None:
        return port
    return port.model_copy(update={"pinned": pin.value, "is_default_pinned": pin.is_default})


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
