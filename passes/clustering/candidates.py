"""Which nodes may be compiled, and what the user asked for each."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_ir as ir

from passes.clustering import marks
from passes.clustering.live import describe, live_nodes
from passes.clustering.options import ClusteringOptions
from passes.graph.edges import bodies, constant_of
from passes.graph.inlining import callees_first
from passes.ops import Trait, record_of

Refusal = Callable[[ir.Node], str | None]


class Standing(NamedTuple):
    """A node is a candidate if it has no `refusal`."""

    refusal: str | None = None
    scope: str | None = None
    forced: bool = False
    is_entered: bool = False
    """It is a control whose bodies are cut. No cluster holds it, yet it does not fall back."""

    @property
    def falls_back(self) -> bool:
        return self.refusal is not None and not self.is_entered


_PLAIN = Standing()


class _Culprit(NamedTuple):
    path: tuple[str, ...]
    reason: str


class _Patterns:
    def __init__(self, globs: Iterable[str]) -> None:
        self._literal = set(globs)  # Exporters put brackets in names, which a glob would misread.
        self._regex = re.compile("|".join(map(fnmatch.translate, sorted(self._literal))))

    def match(self, node: ir.Node) -> bool:
        return bool(self._literal) and any(
            text and (text in self._literal or self._regex.match(text)) for text in (node.name, node.op_type)
        )


class Candidates:
    def __init__(self, model: ir.Model, refusal: Refusal, options: ClusteringOptions) -> None:
        self._refusal = refusal
        self._force = _Patterns(options.force)
        self._opt_out = _Patterns(options.opt_out)
        self._scopes = [(name, _Patterns(globs)) for name, globs in sorted(options.scopes.items())]
        self._in_function: dict[ir.OperatorIdentifier, _Culprit | None] = {}
        for identifier in callees_first(model):
            self._in_function[identifier] = self._first_culprit([model.functions[identifier].graph])

    def standing(self, node: ir.Node) -> Standing:
        refusal = None
        if (culprit := self._culprit(node)) is not None:
            refusal = (
                f"holds {' > '.join(culprit.path)}: {culprit.reason}" if culprit.path else culprit.reason
            )
        scope = node.metadata_props.get(marks.SCOPE) or None
        if scope is None and self._scopes:
            scope = next((name for name, patterns in self._scopes if patterns.match(node)), None)
        forced = _is_set(node, marks.FORCE) or self._force.match(node)
        return Standing(refusal, scope, forced) if refusal or scope or forced else _PLAIN

    def is_opted_out(self, node: ir.Node) -> bool:
        return _is_set(node, marks.OPT_OUT) or self._opt_out.match(node)

    def _culprit(self, node: ir.Node) -> _Culprit | None:
        if self.is_opted_out(node):
            return _Culprit((), "opted out")
        if _is_random(node):
            return _Culprit((), f"{node.op_type} is random, so its compiled code could not be checked")
        held = self._first_culprit(bodies(node))
        if self._in_function and node.op_identifier() in self._in_function:
            return held or self._in_function[node.op_identifier()]
        if held is None and (reason := self._refusal(node)) is not None:
            return _Culprit((), reason or "the back end refuses it")
        return held

    def _first_culprit(self, graphs: list[ir.Graph]) -> _Culprit | None:
        for node in [node for graph in graphs for node in live_nodes(graph)]:
            if (culprit := self._culprit(node)) is not None:
                return _Culprit((describe(node), *culprit.path), culprit.reason)
        return None


def _is_set(node: ir.Node, key: str) -> bool:
    return node.metadata_props.get(key, "").lower() not in ("", "0", "false", "no")


def _is_random(node: ir.Node) -> bool:
    if node.op_type != "Dropout":
        return record_of(node).has(Trait.RANDOM)
    if len(node.inputs) < 3 or (training := node.inputs[2]) is None:
        return False
    mode = constant_of(training)
    return mode is None or bool(mode.numpy().any())
