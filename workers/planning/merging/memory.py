"""Orders a variant's clusters for a low peak of memory, and notes the tensors that make up the peak."""

from collections.abc import Sequence

import onnx_ir as ir

from passes.analyses import Allowances, Step, plan_memory
from passes.shapes.sizes import stated_bytes
from workers.messages.results import Figures, Spent
from workers.planning.cutting.placed import Entered, PlacedStep, label
from workers.planning.plan import Footprint, Peak, StepTensors
from workers.planning.preparing.prepare import VariantGraph
from workers.planning.sizing.footprint import known_sizes, peak_of, step_of


def order_by_memory(
    prepared: VariantGraph, placed: Sequence[PlacedStep], entered: Sequence[Entered], allowances: Allowances
) -> tuple[list[PlacedStep], Peak]:
    footprint = _footprint(prepared, placed, entered)
    sizes = known_sizes(footprint)
    figures = [Figures.of(each.code) if each.code else None for each in placed]
    steps = [
        step_of(tensors, own.peak_bytes if own else 0, sizes)
        for tensors, own in zip(footprint.steps, figures, strict=True)
    ]
    # Each change between the two runtimes costs time, so an order with fallback steps is kept as it is.
    if entered or any(each.outside for each in placed):
        steps = [
            Step((*step.reads, f"\0{turn - 1}"), (*step.writes, f"\0{turn}"), step.scratch)
            for turn, step in enumerate(steps)
        ]
    chosen = plan_memory(steps, sizes, footprint.kept, allowances)
    footprint = footprint.model_copy(update={"steps": tuple(footprint.steps[n] for n in chosen.order)})
    peak = peak_of(footprint, [figures[n] for n in chosen.order])
    more = {
        "spending": tuple(Spent(**vars(spending)) for spending in chosen.spending),
        "footprint": footprint if prepared.dynamic_inputs else None,
    }
    return [placed[n] for n in chosen.order], peak.model_copy(update=more)


def _footprint(prepared: VariantGraph, placed: Sequence[PlacedStep], entered: Sequence[Entered]) -> Footprint:
    """What a control takes from its bodies, or hands on, counts as live throughout."""
    graph = prepared.model.graph
    regions = [region for each in entered for region in each.regions]
    handed_on = [
        *(v for each in entered for v in each.node.outputs),
        *(v for r in regions for v in r.graph.inputs),
    ]
    values = [*graph.inputs, *handed_on, *(value for each in placed for value in each.use.outputs)]
    return Footprint(
        sizes={_name(value): stated_bytes(value, prepared.shapes) for value in values},
        kept=tuple(_name(value) for value in (*graph.outputs, *(v for r in regions for v in r.results))),
        steps=tuple(
            StepTensors(
                reads=tuple(map(_name, each.use.inputs)),
                writes=tuple(map(_name, each.use.outputs)),
                inside=tuple(node.outputs[0].name or label(node) for node in each.use.nodes if each.part),
            )
            for each in placed
        ),
    )


def _name(value: ir.Value) -> str:
    return value.name or ""
