"""Frees the dims of the inputs that only a branch reads.

A merged decoder takes a dummy cache when it does not use one. Its dims have the names of real ones, but not
their sizes, so the names may bind it only in a call that takes its branch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from passes.graph.edges import bodies
from passes.graph.names import NamePool

Branches = tuple[ir.Graph, ...]
"""Each lies within the one before."""
Place = tuple[ir.Value, int]


@dataclass(frozen=True)
class Tie:
    """Shapes are inferred as if these two dims were equal. That matters only to a call that takes the branches."""

    place: Place
    source: Place
    branches: Branches

    @property
    def undecided(self) -> Branches:
        """Folding empties a branch that is always taken."""
        return tuple(branch for branch in self.branches if branch.outputs)


@dataclass(frozen=True)
class BranchInputs:
    declared: dict[ir.Value, ir.Shape | None] = field(default_factory=dict)
    """Each input that only a branch reads, with its shape from before."""
    ties: tuple[Tie, ...] = ()


def free_branch_inputs(graph: ir.Graph) -> BranchInputs:
    """Renames dims, so that no size is read from an input that the call may not need."""
    around = dict(_branches_around(graph, ()))
    if not any(around.values()):
        return BranchInputs()
    homes = {value: _home(value, around) for value in graph.inputs}
    places: dict[str, list[Place]] = {}
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, ir.SymbolicDim) and dim.value not in (None, "", "?"):
                places.setdefault(str(dim.value), []).append((value, axis))
    declared = {value: value.shape for value, home in homes.items() if home}
    names, ties = NamePool(places), []
    for name, named in places.items():
        # The first place gives a name its size. If every call needs that input, all the others can rely on it.
        is_shared = not homes[named[0][0]]
        sources: dict[Branches, tuple[Place, str]] = {}
        for value, axis in named:
            group = () if is_shared else homes[value]
            if group not in sources:
                sources[group] = (value, axis), names.take(name) if sources else name
            source, own = sources[group]
            if own != name:
                declared.setdefault(value, value.shape)
                value.shape = ir.Shape([own if n == axis else dim for n, dim in enumerate(value.shape or ())])
            if value in declared and source != (value, axis):
                ties.append(Tie((value, axis), source, homes[value]))
    return BranchInputs(declared, tuple(ties))


def _branches_around(graph: ir.Graph, outer: Branches) -> Iterator[tuple[ir.Graph, Branches]]:
    yield graph, outer
    for node in graph:
        for body in bodies(node) if node.attributes else ():
            yield from _branches_around(body, (*outer, body) if node.op_type == "If" else outer)


def _home(value: ir.Value, around: dict[ir.Graph, Branches]) -> Branches:
    """The branches that hold all of its readers."""
    paths = {around[use.node.graph] for use in value.uses() if use.node.graph in around}
    shared = [steps[0] for steps in zip(*paths, strict=False) if len(set(steps)) == 1]
    return () if value.is_graph_output() else tuple(shared)
