"""Follows a program's branches and loops on the host, where the module's own functions cannot be used."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm_runtime.bundle.control import Barred, Body, Branch, Loop, Rows
from farm_runtime.bundle.protos import as_dtype
from farm_runtime.bundle.segments import Compound, Part, ProgramBlock
from farm_runtime.earlier_formats.index_guards import require_in_tables
from farm_runtime.engines.device import DeviceTensor
from farm_runtime.errors import InputError


@dataclass(slots=True)
class Walk:
    values: dict[int, Any]
    barred: Barred
    runs_whole: Callable[[Compound], bool]
    each_turn: Callable[[], None]

    def parts(self, block: ProgramBlock) -> Iterator[Part]:
        """The caller runs each, and puts its results among the values, before it asks for the next."""
        for part, dying in block.parts:
            if not isinstance(part, Compound) or self.runs_whole(part):
                yield part
            elif isinstance(part.control, Branch):
                yield from self._branch(part.control, part.blocks)
            elif isinstance(part.control, Loop):
                yield from self._loop(part.control, part.blocks[0])
            else:
                yield from self.parts(part.blocks[0])
            for value in dying:
                self.values.pop(value, None)

    def _body(self, body: Body, block: ProgramBlock) -> Iterator[Part]:
        if body.number in self.barred:
            raise InputError(self.barred[body.number])
        return self.parts(block)

    def _branch(self, branch: Branch, blocks: tuple[ProgramBlock, ...]) -> Iterator[Part]:
        side = 0 if self._scalar(branch.condition, branch.node) else 1
        yield from self._body(branch.bodies[side], blocks[side])
        for output, result in zip(branch.outputs, branch.results[side], strict=True):
            self.values[output] = _unshared(self.values[result])

    def _loop(self, loop: Loop, block: ProgramBlock) -> Iterator[Part]:
        values = self.values
        scanned = [on_host(values[each.whole])[:: -1 if each.is_reversed else 1] for each in loop.scanned]
        limit = self._limit(loop, {len(array) for array in scanned})
        goes_on = loop.starts is None or self._scalar(loop.starts, loop.node)
        state = [values[each.first] for each in loop.carried]
        stacks: list[list[Any]] = [[] for _ in loop.stacked]
        for turn in itertools.count() if limit is None else range(limit):
            if not goes_on:
                break
            self.each_turn()
            values.update(zip((each.current for each in loop.carried), state, strict=True))
            for each, array in zip(loop.scanned, scanned, strict=True):
                values[each.row] = array[turn, ...].copy()
            if loop.counter is not None:
                values[loop.counter] = np.full([1] * loop.counter_rank, turn, np.int64)
            require_in_tables(loop, turn, values)
            yield from self._body(loop.body, block)
            state = [values[each.following] for each in loop.carried]
            for each, stack in zip(loop.stacked, stacks, strict=True):
                stack.append(on_host(values[each.row]))
            goes_on = loop.goes_on is None or self._scalar(loop.goes_on, loop.node)
        values.update(zip((each.last for each in loop.carried), map(_unshared, state), strict=True))
        for each, stack in zip(loop.stacked, stacks, strict=True):
            values[each.whole] = _stacked(each, stack, loop.node)

    def _limit(self, loop: Loop, lengths: set[int]) -> int | None:
        if len(lengths) > 1 or 0 in lengths:
            raise InputError(
                f'node "{loop.node}" scans inputs of the lengths {sorted(lengths)}: expected one length above 0'
            )
        if lengths:
            return min(lengths)
        return loop.most if loop.count is None else self._scalar(loop.count, loop.node)

    def _scalar(self, value: int, node: str) -> int:
        array = on_host(self.values[value])
        if array.size != 1:
            raise InputError(f'node "{node}" needs a condition or a count of one element, not {array.size}')
        return int(array.item())


def on_host(held: Any) -> Any:
    return held.copy() if type(held) is DeviceTensor else held


def _unshared(held: Any) -> Any:
    """A body may hand on an array of the caller's, or one array twice."""
    return held.copy() if isinstance(held, np.ndarray) else held


def _stacked(rows: Rows, arrays: list[Any], node: str) -> Any:
    if not arrays:
        return np.empty((0, *rows.row_shape), as_dtype(rows.dtype))
    if len({array.shape for array in arrays}) > 1:
        raise InputError(f'the turns of node "{node}" give one of its scan outputs rows of different shapes')
    return np.stack(arrays[::-1] if rows.is_reversed else arrays)
