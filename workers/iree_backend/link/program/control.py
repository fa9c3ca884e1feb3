"""Writes the functions of a module that branch and loop. Each function that they call has finished when it returns."""

from collections.abc import Container, Sequence

from farm_runtime.bundle.control import Body, Branch, Loop, Rows
from farm_runtime.bundle.segments import Compound, ProgramBlock
from workers.iree_backend.link.conventions import I32, I64, VIEW, body_guard
from workers.iree_backend.link.program import tensors
from workers.iree_backend.link.writer import Register, VmWriter, element_of

_ENDLESS = 2**63 - 1


def compound_function(compound: Compound, guarded: Container[int]) -> str:
    """`guarded` are the numbers of the bodies that have a guard."""
    writer = _ControlWriter(guarded)
    writer.arguments = writer.views(compound.inputs)
    if isinstance(compound.control, Branch):
        writer.branch(compound.control, compound.blocks)
    elif isinstance(compound.control, Loop):
        writer.turns(compound.control, compound.blocks[0])
    else:
        writer.block(compound.blocks[0])
        writer.give(*writer.views(compound.outputs))
    assert compound.function is not None
    return writer.function(compound.function, is_exported=True)


class _ControlWriter(VmWriter):
    def __init__(self, guarded: Container[int]) -> None:
        super().__init__()
        self._guarded = guarded

    def block(self, block: ProgramBlock, body: Body | None = None) -> None:
        if body and body.number in self._guarded:
            self.invoke(body_guard(body.number), [])
        for part in block:
            assert part.function is not None
            self.invoke(part.function, self.views(part.inputs), self.views(part.outputs))

    def branch(self, branch: Branch, blocks: Sequence[ProgramBlock]) -> None:
        def take(side: int) -> None:
            self.block(blocks[side], branch.bodies[side])
            self.give(*self.views(branch.results[side]))

        with self.when(self._condition(branch.condition)):
            take(0)
        take(1)

    def turns(self, loop: Loop, block: ProgramBlock) -> None:
        limit, stacks = self._limit(loop), [self.new_list(0) for _ in loop.stacked]
        firsts, held = [each.first for each in loop.carried], [each.current for each in loop.carried]
        go_round, (turn, going, *current) = self.loop(
            [self.typed(0, I64), self._condition(loop.starts).widened(), *self.views(firsts)],
            [I64, I64, *self.views(held)],
        )
        with self.when((turn < limit) & going.narrowed()):
            self._begin_turn(loop, turn, limit)
            self.block(block, loop.body)
            for rows, stack in zip(loop.stacked, stacks, strict=True):
                self.run(tensors.append, stack, self.view_of(rows.row))
            following = self.views(each.following for each in loop.carried)
            go_round(turn + 1, self._condition(loop.goes_on).widened(), *following)
        with self.when(turn.is_set()):
            self.give(
                *current, *(self._stacked(*pair, turn) for pair in zip(loop.stacked, stacks, strict=True))
            )
        self.give(*current, *map(self._empty, loop.stacked))

    def _limit(self, loop: Loop) -> Register:
        if loop.count is not None:
            return tensors.read_count(self, self.view_of(loop.count))
        if not loop.scanned:
            return self.typed(_ENDLESS if loop.most is None else loop.most, I64)
        first, *others = (self.dim(self.view_of(each.whole), 0) for each in loop.scanned)
        for holds in (first.is_set(), *map(first.equals, others)):
            self.require(holds, f'node "{loop.node}" scans inputs that lack one length above 0')
        return first

    def _begin_turn(self, loop: Loop, turn: Register, limit: Register) -> None:
        if loop.counter is not None:
            buffer = self.call(tensors.write_count, turn)
            self.view(buffer, 8, "int64", [1] * loop.counter_rank, self.view_of(loop.counter))
        for rows in loop.scanned:
            length, dims = self._measure(whole := self.view_of(rows.whole), 1, rows)
            buffer = self.call(tensors.row, whole, limit - turn - 1 if rows.is_reversed else turn, length)
            self.view(buffer, length, rows.dtype, dims, self.view_of(rows.row))

    def _stacked(self, rows: Rows, stack: Register, turns: Register) -> Register:
        length, dims = self._measure(stack.get(0, VIEW), 0, rows)
        buffer = self.call(tensors.stack, stack, length, int(rows.is_reversed))
        return self.view(buffer, turns * length, rows.dtype, [turns, *dims])

    def _empty(self, rows: Rows) -> Register:
        return self.view(tensors.space(self, self.typed(0, I64)), 0, rows.dtype, [0, *rows.row_shape])

    def _measure(self, view: Register, first_axis: int, rows: Rows) -> tuple[Register, list[Register]]:
        """A row's bytes and dims."""
        length = self.call(tensors.elements, view, first_axis) * element_of(rows.dtype)[1]
        return length, [self.dim(view, first_axis + axis) for axis in range(len(rows.row_shape))]

    def _condition(self, value: int | None) -> Register:
        return self.typed(1, I32) if value is None else tensors.read_bool(self, self.view_of(value))
