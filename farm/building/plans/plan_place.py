"""Finds the key of a model's plan, which covers the constants that the plan rests on and no weight.

Which constants those are is known only once the model has been planned. So the skeleton's own key leads to an
entry that lists them, and their values complete the key. If other values make a plan rest on more constants, the
completed key leads to a further list.
"""

from dataclasses import dataclass, field

from farm.cache import Key
from farm.compiling.context import BuildContext
from farm.model.reliance import Reliance
from farm.model.skeleton import Skeleton


@dataclass
class PlanPlace:
    context: BuildContext
    skeleton: Skeleton
    key: Key
    _covered: Reliance = field(default_factory=Reliance)

    async def find(self) -> Key:
        """Where this model's plan is, if it is cached."""
        while listed := await self.context.get(self._list_key(), Reliance):
            if not (listed.fits(self.skeleton.weights) and self._cover(listed)):
                break
        return self.key

    async def make(self, reliance: Reliance) -> Key:
        """Where to put a plan that rests on these constants."""
        await self.find()
        list_key = self._list_key()
        if self._cover(reliance):
            await self.context.put(list_key, reliance)
        return self.key

    def _cover(self, more: Reliance) -> bool:
        """Returns whether the key had to change."""
        covered = self._covered | more
        if covered == self._covered:
            return False
        self._covered = covered
        self.key = Key(
            self.key.kind, {**self.key.ingredients, "constants": covered.digest(self.skeleton.weights)}
        )
        return True

    def _list_key(self) -> Key:
        return Key("reliance", {"plan": self.key.digest})
