"""Writes a plan as a bundle's program, with a guard for all that the code which was chosen takes for granted."""

from farm.building.plans.stored_plan import MadePlan, StoredPlan
from farm_runtime.bundle.program import Guards, Port, Program, ProgramStep, Value
from workers.planning.plan import PlannedStep, ShardCall, Terminal, VariantPlan


def program_of(made: MadePlan) -> Program:
    plan = made.stored.plan
    return Program(
        values=tuple(Value(name=name, dtype=dtype) for name, dtype in plan.values),
        inputs=tuple(_port(plan, each) for each in plan.inputs),
        outputs=tuple(_port(plan, each) for each in plan.outputs),
        steps=tuple(_step(made, step) for step in plan.steps),
        guards=_guards(made.stored),
        is_whole=plan.is_all_compiled,
        order=plan.order,
    )


def _port(plan: VariantPlan, end: Terminal) -> Port:
    name, _ = plan.values[end.value]
    return Port(name=name, **dict(end))


def _step(made: MadePlan, step: PlannedStep) -> ProgramStep:
    if not step.is_compiled:
        return _call(step.call)
    code, history = made.codes.get(step.call.shard), made.stored.histories[step.call.shard]
    return _call(step.call, code.piece.prefix if code else "", handles_empty=history.handles_empty)


def _call(call: ShardCall, piece: str | None = None, *, handles_empty: bool = True) -> ProgramStep:
    return ProgramStep(
        shard=call.shard,
        piece=piece,
        inputs=call.inputs,
        parameters=call.constants,
        outputs=call.outputs,
        handles_empty=handles_empty,
    )


def _guards(stored: StoredPlan) -> Guards:
    plan = stored.plan
    compiled = {n: stored.histories[step.call.shard] for n, step in enumerate(plan.steps) if step.is_compiled}
    nonzero: dict[str, list[int]] = {}
    for number, history in compiled.items():
        for dim in () if history.handles_empty else plan.steps[number].dims_that_may_be_zero:
            nonzero.setdefault(dim, []).append(number)
    return Guards(
        symbols=plan.symbols,
        sizes=plan.sizes,
        nonzero={dim: tuple(numbers) for dim, numbers in nonzero.items()},
        watched=tuple(
            number
            for number, history in compiled.items()
            if plan.steps[number].may_be_empty_unforeseen and not history.handles_empty
        ),
    )
