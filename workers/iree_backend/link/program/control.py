"""Writes the functions of a module that branch and loop. Each function that they call has finished when it returns."""

from collections.abc import Container, Iterable, Sequence

from farm_runtime.bundle.control import Body, Branch, Loop, Rows
from farm_runtime.bundle.segments import Compound, ProgramBlock
from workers.iree_backend.link.conventions import BUFFER, LIST, VIEW, body_guard
from workers.iree_backend.link.program.writer import VmWriter, element_of, passed, views
from workers.iree_backend.mlir.listing import signature

_ENDLESS = 2**63 - 1


def compound_function(compound: Compound, guarded: Container[int]) -> str:
    """`guarded` are the numbers of the bodies that have a guard."""
    writer = _ControlWriter(guarded)
    if isinstance(compound.control, Branch):
        writer.branch(compound.control, compound.blocks)
    elif isinstance(compound.control, Loop):
        writer.loop(compound.control, compound.blocks[0])
    else:
        writer.block(compound.blocks[0])
        writer.give(views(compound.outputs))
    assert compound.function is not None
    function = writer.function(compound.function, views(compound.inputs), [VIEW] * len(compound.outputs))
    return f"{function}\nvm.export @{compound.function}"


class _ControlWriter(VmWriter):
    def __init__(self, guarded: Container[int]) -> None:
        super().__init__()
        self._guarded = guarded

    def block(self, block: ProgramBlock, body: Body | None = None) -> None:
        if body and body.number in self._guarded:
            self.run(body_guard(body.number), [])
        for part in block:
            assert part.function is not None
            self.run(part.function, views(part.inputs), views(part.outputs))

    def branch(self, branch: Branch, blocks: Sequence[ProgramBlock]) -> None:
        self.verbatim(f"vm.cond_br {self._condition(branch.condition)}, ^side0, ^side1")
        for side, block in enumerate(blocks):
            self.verbatim(f"^side{side}:")
            self.block(block, branch.bodies[side])
            self.give(views(branch.results[side]))

    def loop(self, loop: Loop, block: ProgramBlock) -> None:
        def go_round(turn: str, condition: int | None, state: Iterable[int]) -> None:
            operands = [(turn, "i64"), (self._condition(condition), "i32"), *views(list(state))]
            self.verbatim(f"vm.br ^head({passed(operands)})")

        limit, current = self._limit(loop), views([each.current for each in loop.carried])
        stacks = [self.add(f"vm.list.alloc {self.i32(8)} : (i32) -> {LIST}") for _ in loop.stacked]
        go_round(self.i64(0), loop.starts, (each.first for each in loop.carried))
        self.verbatim(f"^head({signature([('%turn', 'i64'), ('%going', 'i32'), *current])}):")
        is_below = self.add(f"vm.cmp.lt.i64.s %turn, {limit} : i64")
        self.verbatim(
            f"vm.cond_br {self.add(f'vm.and.i32 {is_below}, %going : i32')}, ^body, ^done",
            "^body:",
        )
        self._begin_turn(loop, limit)
        self.block(block, loop.body)
        for rows, stack in zip(loop.stacked, stacks, strict=True):
            self.run("farm.append", [(stack, LIST), *views([rows.row])])
        following = self.add(f"vm.add.i64 %turn, {self.i64(1)} : i64")
        go_round(following, loop.goes_on, (each.following for each in loop.carried))
        self.verbatim("^done:")
        has_run = self.add("vm.cmp.nz.i64 %turn : i64")
        self.verbatim(f"vm.cond_br {has_run}, ^ran, ^never", "^ran:")
        self.give([*current, *((view, VIEW) for view in map(self._stacked, loop.stacked, stacks))])
        self.verbatim("^never:")
        self.give([*current, *((view, VIEW) for view in map(self._empty, loop.stacked))])

    def _limit(self, loop: Loop) -> str:
        if loop.count is not None:
            return self.call("farm.read_count", views([loop.count]), "i64")
        if not loop.scanned:
            return self.i64(_ENDLESS if loop.most is None else loop.most)
        first, *others = (self.dim(f"%v{each.whole}", 0) for each in loop.scanned)
        for test in (f"vm.cmp.nz.i64 {first}", *(f"vm.cmp.eq.i64 {first}, {other}" for other in others)):
            self.require(
                self.add(f"{test} : i64"), f'node "{loop.node}" scans inputs that lack one length above 0'
            )
        return first

    def _begin_turn(self, loop: Loop, limit: str) -> None:
        if loop.counter is not None:
            buffer = self.call("farm.write_count", [("%turn", "i64")], BUFFER)
            self.view(buffer, self.i64(8), "int64", [self.i64(1)] * loop.counter_rank, f"%v{loop.counter}")
        for rows in loop.scanned:
            whole, number = f"%v{rows.whole}", "%turn"
            if rows.is_reversed:
                left = self.add(f"vm.sub.i64 {limit}, %turn : i64")
                number = self.add(f"vm.sub.i64 {left}, {self.i64(1)} : i64")
            length, dims = self._measure(whole, 1, rows)
            buffer = self.call("farm.row", [(whole, VIEW), (number, "i64"), (length, "i64")], BUFFER)
            self.view(buffer, length, rows.dtype, dims, f"%v{rows.row}")

    def _stacked(self, rows: Rows, stack: str) -> str:
        first = self.add(f"vm.list.get.ref {stack}, {self.i32(0)} : ({LIST}, i32) -> {VIEW}")
        length, dims = self._measure(first, 0, rows)
        operands = [(stack, LIST), (length, "i64"), (self.i32(int(rows.is_reversed)), "i32")]
        total = self.add(f"vm.mul.i64 %turn, {length} : i64")
        return self.view(self.call("farm.stack", operands, BUFFER), total, rows.dtype, ["%turn", *dims])

    def _empty(self, rows: Rows) -> str:
        buffer = self.call("farm.space", [(self.i64(0), "i64")], BUFFER)
        return self.view(buffer, self.i64(0), rows.dtype, [*map(self.i64, (0, *rows.row_shape))])

    def _measure(self, view: str, first_axis: int, rows: Rows) -> tuple[str, list[str]]:
        """A row's bytes and dims."""
        count = self.call("farm.elements", [(view, VIEW), (self.i32(first_axis), "i32")], "i64")
        length = self.add(f"vm.mul.i64 {count}, {self.i64(element_of(rows.dtype)[1])} : i64")
        return length, [self.dim(view, first_axis + axis) for axis in range(len(rows.row_shape))]

    def _condition(self, value: int | None) -> str:
        return self.i32(1) if value is None else self.call("farm.read_bool", views([value]), "i32")
