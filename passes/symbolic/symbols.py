"""The symbols of one analysis, and what it knows of a graph's inputs."""

from collections.abc import Mapping
from copy import copy
from typing import Literal

import onnx_ir as ir

from passes.graph.maps import map_type
from passes.graph.names import NamePool
from passes.symbolic.answers import Facts
from passes.symbolic.expr import Expr, Symbol
from passes.symbolic.info import Output
from passes.symbolic.naming import identifier, is_identifier

Kind = Literal["shape", "value"]
Limits = dict[tuple[Expr, int], ir.Node]
"""Expressions, each with the magnitude that it is assumed not to pass and the node that computes it."""


class SymbolTable:
    """Makes each symbol once, under a name of its own."""

    def __init__(
        self, graph: ir.Graph, given: Mapping[ir.Value, Facts], limits: Limits, least: Mapping[Expr, int]
    ) -> None:
        self.limits, self.least = limits, least
        self._given = given
        self._given_symbols: dict[str, Symbol] = {}
        self._named: dict[str, Expr] = {}
        self._fresh: dict[tuple[ir.Value | None, Kind, int], Expr] = {}
        self.printed: dict[str, Expr] = {}  # the dims that were handed to ONNX's inference as text
        self.data_dependent = 0  # how many symbols are no input's

        places: dict[str, tuple[ir.Value, int]] = {}
        for value in graph.inputs:
            if value not in given:
                for index, dim in enumerate(value.shape or ()):
                    if name := _dim_name(dim):
                        places.setdefault(name, (value, index))
        self._read_given()
        kept = {name for name in places if is_identifier(name) and name not in self._given_symbols}
        self._names = NamePool([*kept, *self._given_symbols])
        for name, (value, index) in places.items():
            printed = name if name in kept else self._names.take(identifier(name))
            self._named[name] = Expr.of(Symbol(value, "shape", index, printed))

    def fresh(self, source: ir.Value | None, kind: Kind, index: int) -> Expr:
        key = (source, kind, index)
        if key not in self._fresh:
            if source is not None and source.is_graph_input() and kind == "shape":
                wish = identifier(f"{source.name}_dim{index}")
            else:
                wish = f"u{self.data_dependent}"
                self.data_dependent += 1
            self._fresh[key] = Expr.of(Symbol(source, kind, index, self._names.take(wish)))
        return self._fresh[key]

    def for_call(self) -> "SymbolTable":
        """A table for one call of a function, whose values have other sizes in each call."""
        table = copy(self)
        table._fresh = {}
        return table

    def describe_input(self, value: ir.Value) -> Output:
        """An input of the main graph, by the facts given or else by its declared type."""
        if (facts := self._given.get(value)) is not None:
            shape = [Expr.parse(text, self._given_symbols) for text in facts.shape]
            if facts.value is None:
                return Output(ir.DataType(facts.dtype), shape)
            elements = [Expr.parse(text, self._given_symbols) for text in facts.value]
            return Output(ir.DataType(facts.dtype), shape, elements)
        if value.type is None and (held := map_type(value)):
            return Output(
                None, None, reason=f'input "{value.name}" is a map', container=held.SerializeToString()
            )
        if value.type is None:
            return Output(None, None, reason=f'input "{value.name}" declares no type')
        if not isinstance(value.type, ir.TensorType):
            container = ir.serde.serialize_type(value.type).SerializeToString()
            return Output(None, None, reason=f'input "{value.name}" is not a tensor', container=container)
        if value.shape is None:
            return Output(value.dtype, None, reason=f'input "{value.name}" declares no shape')
        dims = [d if isinstance(d, int) and d >= 0 else self._named.get(_dim_name(d)) for d in value.shape]
        return Output(value.dtype, dims)

    def _read_given(self) -> None:
        for value, facts in self._given.items():
            parts: list[tuple[Kind, tuple[str, ...]]] = [("shape", facts.shape), ("value", facts.value or ())]
            for kind, texts in parts:
                for index, text in enumerate(texts):
                    expr = Expr.parse(text)
                    for symbol in expr.symbols():
                        known = self._given_symbols.setdefault(symbol.name, symbol)
                        if known.source is None and expr.singleton():
                            self._given_symbols[symbol.name] = Symbol(value, kind, index, symbol.name)


def _dim_name(dim: int | ir.SymbolicDim) -> str:
    """Some exporters write "?" for a dim with no name."""
    return "" if isinstance(dim, int) or dim.value in (None, "?") else str(dim.value)
