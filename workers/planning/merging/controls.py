"""Writes down a control that is cut inside, over the numbers of a plan's values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from farm_runtime.bundle.control import Body, Branch, Carried, Control, Loop, Rows
from passes.clustering.regions import needed_turns
from passes.graph import control
from passes.graph.control import Turns, handed_on
from passes.graph.edges import constant_of, is_read
from passes.shapes import ShapeAnalysis, Unknown
from passes.symbolic.info import known_condition
from workers import backend
from workers.planning.cutting.placed import Entered, label


@dataclass(frozen=True)
class ControlWriter:
    shapes: ShapeAnalysis
    number: Callable[[ir.Value], int]

    def write(self, entered: Entered, bodies: Sequence[Body]) -> Control:
        node, number = entered.node, self.number
        if (turns := needed_turns(node, self.shapes)) is not None:
            return self._loop(node, turns, bodies[0])
        condition = node.inputs[0]
        assert condition is not None
        then, otherwise = (region.results for region in entered.regions)
        return Branch(
            node=label(node),
            condition=number(condition),
            bodies=(bodies[0], bodies[1]),
            results=(tuple(map(number, then)), tuple(map(number, otherwise))),
            outputs=tuple(number(value) for value in node.outputs if is_read(value)),
            is_plain=self._are_plain([condition, *then, *otherwise]),
        )

    def _loop(self, node: ir.Node, turns: Turns, body: Body) -> Loop:
        number, shapes = self.number, self.shapes
        count, starts, most = turns.most, turns.starts, None
        if count is not None and (known := shapes.info(count).integers()) and constant_of(count) is not None:
            count, most = None, max(known[0].constant or 0, 0)
        if starts is not None and (holds := known_condition(shapes.info(starts))) is not None:
            starts, count, most = (None, count, most) if holds else (None, None, 0)
        counter = turns.counter if turns.counter is not None and is_read(turns.counter) else None
        rows = [each.row for each in (*turns.scanned, *turns.stacked)]
        handled = [*rows, *(value for each in turns.carried for value in (each.first, each.following))]
        return Loop(
            node=label(node),
            body=body,
            most=most,
            count=None if count is None else number(count),
            starts=None if starts is None else number(starts),
            goes_on=None if turns.goes_on is None else number(handed_on(turns.goes_on)),
            counter=None if counter is None else number(counter),
            counter_rank=0 if counter is None else len(shapes.info(counter).shape or ()),
            carried=tuple(
                Carried(
                    first=number(each.first),
                    current=number(each.current),
                    following=number(handed_on(each.following)),
                    last=number(each.last),
                )
                for each in turns.carried
            ),
            scanned=tuple(map(self._rows, turns.scanned)),
            stacked=tuple(map(self._rows, turns.stacked)),
            is_plain=self._are_plain(handled) and all(shapes.info(row).shape is not None for row in rows),
        )

    def _rows(self, rows: control.ScannedRows) -> Rows:
        """With no turn, onnxruntime gives a result the sizes that the model states for its rows, and otherwise 0."""
        dtype, found = self.shapes.dtype(rows.whole), self.shapes.info(rows.row).shape
        assert not isinstance(dtype, Unknown)
        sizes = [dim.constant or 0 for dim in found or ()]
        if rows.row.shape is not None and (found is None or len(found) == len(rows.row.shape)):
            sizes = [max(dim, 0) if isinstance(dim, int) else 0 for dim in rows.row.shape]
        return Rows(
            whole=self.number(rows.whole),
            row=self.number(handed_on(rows.row)),
            dtype=dtype.numpy().name,
            row_shape=tuple(sizes),
            is_reversed=rows.is_reversed,
        )

    def _are_plain(self, values: Iterable[ir.Value]) -> bool:
        return all(backend.takes_type(self.shapes.dtype(value)) for value in values)
