"""What a worker is asked to do."""

from passes.analyses import Allowances
from passes.shards import Shard
from workers.isolation import Limits
from workers.records import Record
from workers.results import Code
from workers.target import Target


class Recipe(Record):
    """One way to compile a shard."""

    name: str
    flags: tuple[str, ...]
    expand: bool = False
    """First replace each op that has a standard function body with that body."""


class Request(Record):
    shard: Shard
    target: Target
    recipe: Recipe
    key: str
    """The digest of the code's key, which makes its symbols unique in a link."""
    compiler: str | None = None
    allowances: Allowances
    code: Code | None = None
    """Already compiled: only check it."""
    check: bool = True
    rivals: tuple[Code, ...] = ()
    """Only time these, each against the first."""
    limits: Limits
    dump: bool = False
