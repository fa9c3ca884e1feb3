"""The one protocol for replacing a node. An op's entry lists its ways, in order of preference:

    "Reshape": Entry(AsView(reshaped), Iree(unless=by_data(1)), Procedure(_reshape))

A way gets a `Site`, and gives its result or raises `UnfitError` with a reason. Each stage of `lower` asks for the
ways of its own kind, and leaves the nodes that none of them fits to the stages after it.

| Stage | Kinds of way | Result |
|---|---|---|
| Spelling out | `FunctionBody`, `Composite` | The plain ops that the node stands for |
| Selecting kernels | `ByKernel`, `AsTerm`, `AsView` | A kernel for this CPU, or a part of one |
| Rewriting | `Rewrite` | Other ONNX nodes, which have entries in their turn |
| Generating | `Formula`, `Loops`, `Procedure`, `Iree` | MLIR for any target, or IREE's own lowering |
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import onnx_ir as ir

from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.ways.site import Site

S = TypeVar("S", bound=Site)
R = TypeVar("R")
W = TypeVar("W")

Objection = Callable[[Site], str | None]
"""Gives a reason against a node, or None."""

_OWN_ENTRY = "farm.entry"


def never(_site: Site) -> None:
    """No objection."""


@dataclass(frozen=True)
class Way(Generic[S, R]):
    """Gets a site of type S, and gives a result of type R."""

    unless: Objection = field(default=never, kw_only=True)

    def apply(self, site: S) -> R:
        """May raise UnfitError, but only before it has changed the graph."""
        raise NotImplementedError


class Entry:
    def __init__(
        self,
        *ways: Way[Any, Any],
        refusal: Objection = never,
        takes_narrow_types: bool = False,
        takes_old_opsets: bool = False,
    ) -> None:
        """The planner leaves a node to onnxruntime if it meets the `refusal`.

        It also does so for float8 or integers below a byte, unless the op `takes_narrow_types`. Rewrites are written
        for recent opsets, so an op that has one is refused in older ones, unless it `takes_old_opsets` without it.
        """
        self.ways, self.refusal = ways, refusal
        self.takes_narrow_types, self.takes_old_opsets = takes_narrow_types, takes_old_opsets

    def way(self, kind: type[W]) -> W | None:
        """The first of this kind."""
        return next((way for way in self.ways if isinstance(way, kind)), None)

    def attempt(self, kind: type[Way[S, R]], site: S) -> R:
        """The result of the first way of this kind that fits. Raises UnfitError, with the reason of each."""
        reasons = []
        for way in self.ways:
            if isinstance(way, kind):
                try:
                    if objection := way.unless(site):
                        raise UnfitError(objection)
                    return way.apply(site)
                except UnfitError as unfit:
                    reasons.append(str(unfit))
        raise UnfitError("; ".join(reasons) or "it has no way of this kind")


def give_entry(node: ir.Node, entry: Entry) -> None:
    """For a node that the lowering makes for itself, such as a guard or the call of a kernel."""
    node.meta[_OWN_ENTRY] = entry


def own_entry(node: ir.Node) -> Entry | None:
    entry: Entry | None = node.meta.get(_OWN_ENTRY)
    return entry
