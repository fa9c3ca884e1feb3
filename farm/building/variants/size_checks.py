"""Gets the verdict and the figures of one shard's dynamic code at given sizes, from the cache or from workers."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farm.cache import Key
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.memo import Lookup
from farm.manifest import Job
from workers.messages.results import AtSize, Code, Verdict
from workers.planning.plan import ShardHistory, StoredBuild

Sizes = tuple[tuple[str, int], ...]
"""For some of a shard's symbols."""

_SIZES_IN_A_TASK = 8
"""They share the weights and the sessions that a check sets up. More would leave other workers idle."""


@dataclass(frozen=True)
class SizeChecks:
    context: BuildContext
    job: Job
    history: ShardHistory
    code: Code

    async def at(self, wanted: Sequence[Sizes]) -> dict[Sizes, AtSize]:
        """`farm plan` gets only what is cached."""
        own, *stand_ins = self.history.builds
        if not stand_ins:
            return await self._of(own, wanted, check=self.job.options.check)
        measured, checked = await asyncio.gather(
            self._of(own, wanted, check=False), self._of(stand_ins[0], wanted, check=True)
        )
        return {
            sizes: answer.model_copy(update={"verdict": answer.verdict or checked[sizes].verdict})
            for sizes, answer in measured.items()
            if sizes in checked
        }

    async def _of(self, build: StoredBuild, wanted: Sequence[Sizes], *, check: bool) -> dict[Sizes, AtSize]:
        code_key = Key("code", build.code_key)
        lookups = {
            sizes: Lookup(
                keys.size_key(code_key, sizes, check=check), AtSize, lambda each: each.is_repeatable
            )
            for sizes in wanted
        }

        async def make(known: Mapping[Sizes, AtSize]) -> dict[Sizes, AtSize]:
            missing = [sizes for sizes in wanted if sizes not in known and self.context.compiling]
            # Every nth, so that each task has small sizes and large ones.
            count = -(-len(missing) // _SIZES_IN_A_TASK)
            made = await asyncio.gather(
                *(self._ask(build, missing[n::count], check=check) for n in range(count))
            )
            return {sizes: each for batch in made for sizes, each in batch.items()}

        return await self.context.memo.several(lookups, make)

    async def _ask(self, build: StoredBuild, batch: Sequence[Sizes], *, check: bool) -> dict[Sizes, AtSize]:
        from farm.compiling.tasks import Tasks
        from workers.messages.requests import Subject

        tasks, subject, code = Tasks(self.context, self.job), Subject.unpack(build.subject), self.code
        if build.code_key != self.history.code_key:
            stand_in = await tasks.compile(subject.shard, subject.target, subject.recipe, check=False)
            if stand_in.code is None:
                return dict.fromkeys(batch, AtSize(verdict=Verdict(failure=stand_in.failure)))
            code = stand_in.code
        name = keys.size_key(Key("code", build.code_key), batch, check=check)
        answers = await tasks.at_sizes(subject, code, name, [dict(sizes) for sizes in batch], check=check)
        return dict(zip(batch, answers, strict=True))
