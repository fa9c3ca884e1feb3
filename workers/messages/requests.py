"""What a worker is asked to do."""

from dataclasses import dataclass

from farm_runtime.bundle.precision import Precision
from farm_runtime.bundle.target import Target
from farm_runtime.records import Record
from passes.analyses import Allowances
from passes.shards import Shard
from workers.messages.results import Code, Compiled, Failure, Result, Verdict


@dataclass(frozen=True)
class Limits:
    seconds: float = 600
    memory_bytes: int | None = None


class Recipe(Record):
    """One way to compile a shard."""

    name: str
    flags: tuple[str, ...]
    expand: bool = False
    """First replace each op that has a standard function body with that body."""
    kernels: bool = False
    """Lower what the farm has its own kernels for to those, and not to IREE's."""
    precision: Precision = "exact"
    """What those kernels round the operands of float products to."""
    choices: dict[str, str] = {}
    """For some of those kernels, by signature, the name of the tiles and algorithm to use. Tuning finds them."""


class Subject(Record):
    """One build of a shard."""

    shard: Shard
    target: Target
    recipe: Recipe


class Request(Record):
    shard: Shard
    target: Target
    recipe: Recipe
    key: str
    """The digest of the code's key, which makes its symbols unique in a link."""
    compiler: str | None = None
    user_flags: tuple[str, ...] = ()
    """The part of the recipe's flags that the user chose."""
    toolchain: dict[str, str] = {}
    """What the key says of the compiler and of the files that the flags name."""
    allowances: Allowances
    code: Code | None = None
    """Already compiled: only check it."""
    check: bool = True
    sizes: tuple[dict[str, int], ...] = ()
    """Sizes for some of the shard's symbols. Only check `code` at each of these, and give its figures there."""
    rivals: tuple[Code, ...] = ()
    """Only time these, each against the first."""
    by_kernel: bool = False
    """Time each of their tunable kernels, and not whole calls."""
    limits: Limits
    dump: bool = False

    def failed(self, failure: Failure) -> Result:
        """The answer for a task that failed as a whole. Code that was already there is not to blame."""
        if self.code or self.rivals:
            return Result(verdict=Verdict(failure=failure))
        return Result(compiled=Compiled(failure=failure))
