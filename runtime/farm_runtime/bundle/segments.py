"""Divides a program into the functions of its module.

Part of the bundle's format: stored modules have these functions, with operands in this order.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farm_runtime.bundle.calls import Function
from farm_runtime.bundle.control import Control, Order, within
from farm_runtime.bundle.program import Program
from farm_runtime.bundle.step import ProgramStep


@dataclass(frozen=True, eq=False)
class Segment:
    """Steps in a row that are all compiled, and then one function of the module; or one fallback step."""

    function: str | None
    steps: tuple[ProgramStep, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    first: int
    """The number of its first step."""
    is_watched: bool = False
    """A step after the first may meet an empty tensor that its code does not handle."""


@dataclass(frozen=True, eq=False)
class Compound:
    """A control with its bodies, or with no `control` a `main` that holds some. All compiled, it is a function."""

    function: str | None
    steps: tuple[ProgramStep, ...]
    """At any depth."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    control: Control | None
    blocks: tuple["ProgramBlock", ...]
    bodies: frozenset[int]
    """The numbers of all that are in it."""
    is_watched: bool
    """A step in it may meet an empty tensor that its code does not handle."""


Part = Segment | Compound


@dataclass(frozen=True, eq=False)
class ProgramBlock:
    """What a body, or the program, runs in order. Each part has the values that nothing reads after it."""

    parts: tuple[tuple[Part, tuple[int, ...]], ...]
    reads: tuple[int, ...]
    """The values from outside."""

    def __iter__(self) -> Iterator[Part]:
        return (part for part, _ in self.parts)

    def nested(self) -> Iterator[Part]:
        for part in self:
            yield part
            for block in part.blocks if isinstance(part, Compound) else ():
                yield from block.nested()


def block_of(program: Program) -> ProgramBlock:
    inputs = tuple(port.value for port in program.main_inputs())
    outputs = tuple(port.value for port in program.outputs)
    main: Part
    if program.is_whole and program.order is None:
        main = Segment("main", program.steps, inputs, outputs, 0, bool(program.guards.watched))
    else:
        block = _block(program, program.in_order(), inputs, outputs, "")
        if not program.is_whole:
            return block
        main = _compound(program, "main", None, [block], inputs, outputs)
    return ProgramBlock(((main, ()),), ())


def segments_of(program: Program) -> list[Segment]:
    return [part for part in block_of(program).nested() if isinstance(part, Segment)]


def functions_of(block: ProgramBlock) -> tuple[list[Function], list[Compound]]:
    """Those that call pieces, and those that call other functions."""
    parts = list(block.nested())
    straight = [
        Function(
            each.function, each.inputs, each.outputs, tuple(step.as_call() for step in each.steps), each.first
        )
        for each in parts
        if isinstance(each, Segment) and each.function
    ]
    return straight, [each for each in parts if isinstance(each, Compound) and each.function]


def _block(
    program: Program, order: Order, given: Sequence[int], results: Sequence[int], name: str
) -> ProgramBlock:
    def is_compiled_step(item: int | Control) -> bool:
        return isinstance(item, int) and program.steps[item].piece is not None

    runs: list[list[int] | Control] = []
    for is_compiled, items in itertools.groupby(order, is_compiled_step):
        if is_compiled:
            runs.append([item for item in items if isinstance(item, int)])
        else:
            runs += [[item] if isinstance(item, int) else item for item in items]
    needed = dict.fromkeys(results)
    parts: list[tuple[Part, list[int]]] = []
    for number, run in reversed(list(enumerate(runs))):
        part: Part
        if isinstance(run, list):
            steps = tuple(program.steps[each] for each in run)
            made = dict.fromkeys(value for step in steps for value in step.outputs)
            read = tuple(dict.fromkeys(value for step in steps for value in step.inputs if value not in made))
            function = None if steps[0].piece is None else f"{name}segment{number}"
            is_watched = not set(program.guards.watched).isdisjoint(run[1:])
            part = Segment(
                function, steps, read, tuple(filter(needed.__contains__, made)), run[0], is_watched
            )
        else:
            part = _control(program, run, f"{name}control{number}")
        parts.append((part, [value for value in part.inputs if value not in needed]))
        needed |= dict.fromkeys(part.inputs)
    own = {*given, *(value for part, _ in parts for value in part.outputs)}
    return ProgramBlock(
        tuple((part, tuple(filter(own.__contains__, dying))) for part, dying in reversed(parts)),
        tuple(value for value in needed if value not in own),
    )


def _control(program: Program, control: Control, name: str) -> Compound:
    blocks = [
        _block(program, body.order, given, results, f"body{body.number}_")
        for body, given, results in control.entries()
    ]
    inputs = dict.fromkeys([*control.operands(), *(value for block in blocks for value in block.reads)])
    is_compiled = control.is_plain and all(part.function for block in blocks for part in block)
    return _compound(program, name if is_compiled else None, control, blocks, tuple(inputs), control.outputs)


def _compound(
    program: Program,
    function: str | None,
    control: Control | None,
    blocks: Sequence[ProgramBlock],
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
) -> Compound:
    items = list(within(program.in_order() if control is None else (control,)))
    numbers = [item for item in items if isinstance(item, int)]
    entries = (entry for item in items if not isinstance(item, int) for entry in item.entries())
    return Compound(
        function=function,
        steps=tuple(program.steps[number] for number in numbers),
        inputs=inputs,
        outputs=outputs,
        control=control,
        blocks=tuple(blocks),
        bodies=frozenset(entry.body.number for entry in entries),
        is_watched=not set(program.guards.watched).isdisjoint(numbers),
    )
