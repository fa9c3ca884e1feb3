"""Looks for faster code for a shard that already has right code.

First each of its kernels gets its best tiles and algorithm, from the cache or by a search. Then the shard's
whole builds race, so that nothing ships that is wrong, or slower than the untuned code.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from farm.compiling import keys
from farm.compiling.memo import Lookup
from farm.compiling.tasks import RecipeResult, Tasks
from farm_runtime.bundle.target import Target
from farm_runtime.records import Record
from passes.shards import Shard
from workers import backend
from workers.messages.requests import Recipe
from workers.messages.results import Candidate

_KERNEL_MUST_BEAT = 0.97
_SHARD_MUST_BEAT = 0.99
"""Shares of the untuned time. A kernel's winner goes to other builds too, so it must be clear of timing's noise."""
_ROUNDS_IN_RACE = 2
_NAMES_SHOWN = 3


class KernelWinner(Record):
    choice: str | None
    """None if no choice beat the untuned one."""


class Race(Record):
    """The untuned recipe comes first. A latency is None if that code could not be timed."""

    recipes: tuple[Recipe, ...]
    latencies: tuple[float | None, ...]

    @property
    def winner(self) -> Recipe:
        times = [latency or float("inf") for latency in self.latencies]
        best = min(range(len(times)), key=times.__getitem__)
        return self.recipes[best if self.latencies[0] and times[best] < times[0] * _SHARD_MUST_BEAT else 0]

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return tuple(
            Candidate(recipe=recipe.name, flags=recipe.flags, latency=latency)
            for recipe, latency in zip(self.recipes, self.latencies, strict=True)
        )


@dataclass
class Tuning:
    tasks: Tasks
    shard: Shard
    ops: Collection[str]
    target: Target
    untuned: RecipeResult
    is_repeatable: bool = True
    """Nothing that depends on the moment, such as a time-out, cut the search short."""

    def listed(self) -> tuple[Candidate, ...]:
        """What a search from an empty cache would try."""
        recipes = (self.untuned.recipe, *(self._rounds(self._tunable) or self._other_flags()))
        return Race(recipes=recipes, latencies=(None,) * len(recipes)).candidates

    async def best(self) -> tuple[RecipeResult, tuple[Candidate, ...]]:
        lookup = Lookup(keys.race_key(self.untuned.key), Race, lambda _: self.is_repeatable)
        race = await self.tasks.context.memo.one(lookup, self._race)
        if race.winner == race.recipes[0]:
            return self.untuned, race.candidates
        return next(iter(await self._passing([race.winner])), self.untuned), race.candidates

    @property
    def _tunable(self) -> Mapping[str, Sequence[str]]:
        return self.untuned.code.tunable if self.untuned.code else {}

    async def _race(self) -> Race:
        others = await self._kernel_rivals() if self._tunable else await self._passing(self._other_flags())
        rivals = list({each.key: each for each in (self.untuned, *others)}.values())
        latencies: tuple[float | None, ...] = (None,)
        if others or self._tunable:
            latencies = await self.tasks.time_whole(self.shard, self.target, rivals)
            self.is_repeatable &= None not in latencies
        return Race(recipes=tuple(each.recipe for each in rivals), latencies=latencies)

    async def _kernel_rivals(self) -> list[RecipeResult]:
        """The build with every kernel's winner, and the search's own fastest, since kernels affect one another."""
        lookups = {
            signature: Lookup(
                keys.kernel_key(signature, self.untuned.key), KernelWinner, lambda _: self.is_repeatable
            )
            for signature in sorted(self._tunable)
        }
        fastest: list[RecipeResult] = []

        async def search(known: Mapping[str, KernelWinner]) -> dict[str, KernelWinner]:
            nonlocal fastest
            found, fastest = await self._search({s: self._tunable[s] for s in lookups if s not in known})
            return found

        winners = await self.tasks.context.memo.several(lookups, search)
        choices = {signature: each.choice for signature, each in winners.items() if each.choice}
        tuned = [self._choosing(choices, f"{self.untuned.recipe.name}, tuned")] if choices else []
        return [*fastest, *await self._passing(tuned)]

    async def _search(
        self, unknown: Mapping[str, Sequence[str]]
    ) -> tuple[dict[str, KernelWinner], list[RecipeResult]]:
        """Kernels are timed apart, so one compile tries a choice for each of them."""
        rounds = await self._passing(self._rounds(unknown))
        if not rounds:
            return {}, []
        usual, *timings = await self.tasks.time_kernels(self.shard, self.target, [self.untuned, *rounds])
        self.is_repeatable &= None not in (usual, *timings)
        timed = [(each, seconds) for each, seconds in zip(rounds, timings, strict=True) if seconds]
        winners = {}
        for signature in unknown.keys() & (usual or {}):
            assert usual is not None
            tried = [
                (seconds[signature], each.recipe.choices[signature])
                for each, seconds in timed
                if signature in seconds and signature in each.recipe.choices
            ]
            if tried:
                least, choice = min(tried)
                has_won = least < usual[signature] * _KERNEL_MUST_BEAT
                winners[signature] = KernelWinner(choice=choice if has_won else None)
        timed.sort(key=lambda pair: sum(pair[1].values()))
        return winners, [each for each, _ in timed[:_ROUNDS_IN_RACE]]

    async def _passing(self, recipes: Sequence[Recipe]) -> list[RecipeResult]:
        """Only checked code is timed: wrong code may well be the fastest."""
        built = await asyncio.gather(
            *(self.tasks.compile(self.shard, self.target, recipe, check=True) for recipe in recipes)
        )
        self.is_repeatable &= all(each.is_repeatable for each in built)
        return [each for each in built if each.has_passed]

    def _rounds(self, tunable: Mapping[str, Sequence[str]]) -> list[Recipe]:
        """Round n gives each kernel its nth choice."""
        rounds = []
        for n in range(max(map(len, tunable.values()), default=0)):
            choices = {signature: names[n] for signature, names in tunable.items() if n < len(names)}
            names = sorted(set(choices.values()))
            shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
            rounds.append(self._choosing(choices, f"{self.untuned.recipe.name} {n + 1} ({shown})"))
        return rounds

    def _choosing(self, choices: dict[str, str], name: str) -> Recipe:
        return self.untuned.recipe.model_copy(update={"name": name, "choices": choices})

    def _other_flags(self) -> list[Recipe]:
        options, first = self.tasks.options, self.untuned.recipe
        others = backend.candidates(
            self.target, self.ops, data_tiling=options.data_tiling, extra=options.compiler_flags
        )
        return [
            first.model_copy(update=each.model_dump(include={"name", "flags"}))
            for each in others
            if each.flags != first.flags
        ]
