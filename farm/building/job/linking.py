"""Gets a variant's module: from the cache, or by a link on the driver or a worker."""

from collections.abc import Iterable

from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.compiling.memo import Lookup
from farm.manifest import Job
from farm_runtime.bundle.program import Program
from farm_runtime.bundle.segments import block_of, functions_of
from farm_runtime.bundle.target import Target
from farm_runtime.errors import FarmError
from farm_runtime.records import Record
from workers import backend
from workers.messages.linking import LinkRequest
from workers.messages.results import Code


class Linked(Record):
    module: bytes


async def module_of(
    context: BuildContext, job: Job, program: Program, codes: Iterable[Code], target: Target
) -> bytes | None:
    """None if nothing in it is compiled."""
    functions, compounds = functions_of(block_of(program))
    if not functions and not compounds:
        return None
    pieces = {code.piece.prefix: code.piece for code in codes}
    key = keys.link_key(repr((functions, compounds, backend.gate_of(program))), pieces, target)

    async def link() -> Linked:
        module = await _link(context, job, LinkRequest(program=program, pieces=pieces, target=target))
        context.ledger.links += 1
        return Linked(module=module)

    async with context.variants.place():
        return (await context.memo.one(Lookup(key, Linked), link)).module


async def _link(context: BuildContext, job: Job, request: LinkRequest) -> bytes:
    if context.farms_out("link") and (
        module := await context.shards.errand(job, request.target, "link", request.pack())
    ):
        return module
    try:
        return await context.step("link", lambda: backend.link(request))
    except backend.LinkError as error:
        raise FarmError(f"cannot link: {error}") from None
