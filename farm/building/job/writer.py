"""Links a job's variants, and writes them with its weights as a bundle."""

import asyncio
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import msgpack

from farm.building.job.linking import module_of
from farm.building.variants.job_variants import PlannedVariant
from farm.compiling import keys
from farm.compiling.context import BuildContext
from farm.manifest import Job
from farm.model.access import Readers
from farm.output.weights import WeightArchive
from farm.reporting.report import ClusterMaps
from farm_runtime.bundle import format as bundle_format
from farm_runtime.bundle.checksum import checksum_of
from farm_runtime.bundle.format import Index, Variant
from farm_runtime.bundle.model_facts import ModelFacts
from workers import backend
from workers.planning.plan import Constant


@dataclass(frozen=True)
class Contents:
    """A bundle, but for where its weights lie."""

    variants: tuple[Variant, ...]
    constants: tuple[Constant, ...]
    files: dict[str, bytes]
    graph: str | None = None

    def with_graph(self, packed: bytes) -> "Contents":
        """That which a checkpoint was exported to."""
        digest = keys.digest(packed)
        return replace(self, files=self.files | {bundle_format.graph_file(digest): packed}, graph=digest)

    def digest(self, job: Job, readers: Readers) -> str:
        parts = [*(record.pack() for record in (*self.variants, *self.constants)), *self.files.values()]
        return keys.digest(
            msgpack.packb([bundle_format.FORMAT, job.name, job.model, astuple(readers), *parts])
        )


async def link_variants(context: BuildContext, job: Job, planned: Sequence[PlannedVariant]) -> Contents:
    numbers: dict[Constant, int] = {}
    programs = []
    for each in planned:
        shared = [numbers.setdefault(constant, len(numbers)) for constant in each.plan.constants]
        programs.append(each.plan.program.with_parameters(shared.__getitem__))
    modules = await asyncio.gather(
        *(
            module_of(context, job, program, each.plan.codes.values(), each.target)
            for each, program in zip(planned, programs, strict=True)
        )
    )
    variants = tuple(
        Variant(
            target=each.target,
            dims=each.dims,
            runtime=backend.compiler_release(),
            module=keys.digest(module) if module else None,
            program=program,
        )
        for each, program, module in zip(planned, programs, modules, strict=True)
    )
    maps = tuple(
        each.clusters.model_copy(update={"variant": str(variant)})
        for each, variant in zip(planned, variants, strict=True)
    )
    shards = {digest: graph for each in planned for digest, graph in each.plan.shards.items()}
    files = {variant.module_file: module for variant, module in zip(variants, modules, strict=True) if module}
    files[bundle_format.SHARDS] = msgpack.packb(dict(sorted(shards.items())))
    files[bundle_format.CLUSTERS] = ClusterMaps(variants=maps).model_dump_json().encode()
    return Contents(variants, tuple(numbers), files)


def write_bundle(
    folder: Path, job: Job, contents: Contents, archive: WeightArchive, model: bytes = b""
) -> None:
    """The model's weights must already be in the folder's archive. `model` is its skeleton's header."""
    parameters = archive.lay_out(contents.constants)
    archive.write_rest(folder / bundle_format.WEIGHTS)
    with (folder / bundle_format.WEIGHTS).open("rb") as weights:
        checksum = checksum_of(weights.fileno())
    index = Index(
        name=job.name,
        source=job.model,
        model=ModelFacts.of(model) if model else None,
        variants=contents.variants,
        parameters=parameters,
        weights_length=archive.length,
        weights_checksum=checksum,
        shards=keys.digest(contents.files[bundle_format.SHARDS]),
        graph=contents.graph,
    )
    for name, content in (contents.files | {bundle_format.INDEX: index.model_dump_json().encode()}).items():
        (folder / name).write_bytes(content)
