"""A variant's plans at each precision, and the plan of any mix of them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

from farm.mixing.search import Mix
from farm_runtime.bundle.precision import Precision
from farm_runtime.bundle.program import Program
from workers.planning.plan import Constant, Plan


@dataclass(frozen=True)
class Choices:
    plans: Mapping[Precision, Plan]

    @cached_property
    def blocks(self) -> dict[int, tuple[Precision, ...]]:
        """The steps that have a choice, each with its precisions.

        A plan offers none if it was cut otherwise, as when a shard failed at one precision only.
        """
        found: dict[int, tuple[Precision, ...]] = {}
        outline = _outline(self.plans["exact"].program)
        for precision, plan in self.plans.items():
            if precision != "exact" and _outline(plan.program) == outline:
                for number, step in enumerate(plan.program.steps):
                    if step.is_compiled and plan.codes[step.shard].precision == precision:
                        found[number] = (*found.get(number, ("exact",)), precision)
        return dict(sorted(found.items()))

    @property
    def likeness(self) -> Hashable:
        """Equal for variants whose blocks have the same weights and choices. With one mix, those store them once."""
        plan = self.plans["exact"]
        return tuple(
            (precisions, frozenset(plan.constants[n].weight for n in plan.program.steps[number].parameters))
            for number, precisions in self.blocks.items()
        )

    def program(self, programs: Mapping[Precision, Program], mix: Mix) -> Program:
        """`programs` are those of the plans, with one numbering of their parameters."""
        chosen = dict(zip(self.blocks, mix, strict=True))
        steps = (programs[chosen.get(n, "exact")].steps[n] for n in range(len(programs["exact"].steps)))
        return programs["exact"].model_copy(update={"steps": tuple(steps)})

    def plan(self, mix: Mix) -> Plan:
        """It holds only the constants that the mix reads."""
        plans = {precision: self.plans[precision] for precision in dict.fromkeys(("exact", *mix))}
        constants: dict[Constant, int] = {}
        programs = {
            precision: _numbered(plan.program, plan.constants, constants) for precision, plan in plans.items()
        }
        used: dict[Constant, int] = {}
        program = _numbered(self.program(programs, mix), tuple(constants), used)

        chosen, steps = dict(zip(self.blocks, mix, strict=True)), []
        shards, codes, histories = {}, {}, {}
        for number, step in enumerate(program.steps):
            precision = chosen.get(number, "exact")
            plan, name = plans[precision], shard_name(step.shard, precision)
            steps.append(step.model_copy(update={"shard": name}))
            shards[name] = plan.shards[step.shard]
            if step.is_compiled:
                codes[name], histories[name] = plan.codes[step.shard], plan.histories[step.shard]
        return plans["exact"].model_copy(
            update={
                "program": program.model_copy(update={"steps": tuple(steps)}),
                "constants": tuple(used),
                "shards": shards,
                "codes": codes,
                "histories": histories,
                "peak": max(
                    (plan.peak for plan in plans.values()), key=lambda peak: peak.allocated_bytes or 0
                ),
            }
        )


def shard_name(digest: str, precision: Precision) -> str:
    """A plan has one code for each shard, so in a mix a shard has a name for each of its precisions."""
    return digest if precision == "exact" else f"{digest}-{precision}"


def _numbered(program: Program, constants: tuple[Constant, ...], numbers: dict[Constant, int]) -> Program:
    """Adds the constants that it reads to `numbers`."""
    return program.with_parameters(lambda own: numbers.setdefault(constants[own], len(numbers)))


def _outline(program: Program) -> Program:
    """All but its code and its weights."""
    steps = tuple(
        step.model_copy(update={"piece": step.piece and "", "parameters": ()}) for step in program.steps
    )
    return program.model_copy(update={"steps": steps}).with_parameters(lambda _: 0)
