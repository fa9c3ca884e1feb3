"""Describes a bundle's inputs and outputs as onnxruntime describes a model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.model_facts import ModelFacts
from farm_runtime.bundle.program import Port, Program

Dim = int | str | None


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    shape: list[Dim] | None
    """A dim on which the variants differ has the model's name for it, or is None."""


def arguments(
    variants: Sequence[Variant],
    facts: ModelFacts | None,
    ports_of: Callable[[Program], Sequence[Port]],
    *,
    are_inferred: bool = False,
) -> list[Argument]:
    """Where the ports' dims `are_inferred`, they are formulas, and the model's own name for one comes first."""
    described = []
    for ports in zip(*(ports_of(variant.program) for variant in variants), strict=True):
        shapes = [port.shape for port in ports if port.shape is not None]
        dims = None
        if len(shapes) == len(ports) and len(set(map(len, shapes))) == 1:
            declared = dict(enumerate(facts.dim_names.get(ports[0].name, ()) if facts else ()))
            dims = [
                sizes[0]
                if len(set(sizes)) == 1
                and not (are_inferred and isinstance(sizes[0], str) and declared.get(axis))
                else declared.get(axis) or name_of(sizes, variants)
                for axis, sizes in enumerate(zip(*shapes, strict=True))
            ]
        described.append(Argument(ports[0].name, ports[0].type, dims))
    return described


def name_of(sizes: Sequence[Dim], variants: Sequence[Variant]) -> str | None:
    """The one name that each variant either binds to its size or leaves standing."""
    names = [
        {size} if isinstance(size, str) else {name for name, bound in variant.dims.items() if bound == size}
        for size, variant in zip(sizes, variants, strict=True)
    ]
    common = set.intersection(*names)
    return common.pop() if len(common) == 1 else None
