"""Turns a plan into all that a bundle and a report need of its variant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farm.building.plans.stored_plan import MadePlan
from farm.building.variants.describe import cluster_map, variant_report
from farm.building.variants.program import program_of
from farm.reporting.report import ClusterMap, VariantReport
from farm_runtime.bundle.program import Program
from farm_runtime.bundle.target import Target
from workers.messages.results import Piece
from workers.planning.plan import Constant


@dataclass(frozen=True)
class ReadyVariant:
    program: Program
    constants: tuple[Constant, ...]
    """The program's parameters are indices into these."""
    shards: Mapping[str, bytes]
    pieces: Mapping[str, Piece]
    report: VariantReport
    clusters: ClusterMap
    reproducers: Mapping[str, bytes]
    dumps: Mapping[str, Sequence[tuple[str, str]]]


def make_ready(made: MadePlan, dims: Mapping[str, int], target: Target) -> ReadyVariant:
    plan, report = made.stored.plan, variant_report(made, dims, target)
    return ReadyVariant(
        program=program_of(made),
        constants=plan.constants,
        shards=plan.shards,
        pieces={code.piece.prefix: code.piece for code in made.codes.values()},
        report=report,
        clusters=cluster_map(plan, report),
        reproducers=plan.reproducers,
        dumps=made.dumps,
    )
