"""Steps, and the numbered form of them that the analyses share.

Steps and tensors are numbered by first appearance, so no result depends on a name or on the hash seed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain


@dataclass(frozen=True, slots=True)
class Step:
    """A node or a whole cluster. `scratch` is the bytes that it needs only while it runs.

    An empty name is an omitted operand, as in ONNX.
    """

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    scratch: int = 0


class StepGraph:
    """Who needs whom, as tables by step number and by tensor number. Only tensors with a size are numbered.

    Rows are plain tuples of numbers, which the garbage collector need not walk.
    """

    def __init__(self, steps: Sequence[Step], sizes: Mapping[str, int], outputs: Collection[str]) -> None:
        writers = _writers(steps)
        kept = set(outputs)
        mentioned = (name for step in steps for name in step.reads + step.writes)
        # An input that is passed straight out takes room although no step names it.
        self.names = list({name: None for name in chain(mentioned, sorted(kept)) if name in sizes})
        numbers = {name: number for number, name in enumerate(self.names)}

        self.scratch = [step.scratch for step in steps]
        self.reads = [tuple({numbers[n]: None for n in step.reads if n in numbers}) for step in steps]
        self.producers = [tuple({writers[n]: None for n in step.reads if n in writers}) for step in steps]
        self.consumers = _inverted(self.producers, len(steps))
        self.edges = sum(map(len, self.producers))

        self.sizes = [sizes[name] for name in self.names]
        self.writers = [writers.get(name) for name in self.names]
        self.readers = _inverted(self.reads, len(self.names))
        self.is_output = [name in kept for name in self.names]
        for name, size in zip(self.names, self.sizes, strict=True):
            if size < 0:
                raise ValueError(f"tensor {name!r} has a negative size, {size}")

    def __len__(self) -> int:
        return len(self.scratch)


def _inverted(rows: list[tuple[int, ...]], count: int) -> list[tuple[int, ...]]:
    """For each number below `count`, the rows that hold it, in order."""
    holders: list[list[int]] = [[] for _ in range(count)]
    for index, row in enumerate(rows):
        for number in row:
            holders[number].append(index)
    return list(map(tuple, holders))


def _writers(steps: Sequence[Step]) -> dict[str, int]:
    """The step that writes each tensor. Refuses steps that cannot run in the order given."""
    writers: dict[str, int] = {}
    for index, step in enumerate(steps):
        if step.scratch < 0:
            raise ValueError(f"step {index} has a negative scratch size, {step.scratch}")
        for name in filter(None, step.writes):
            if name in writers:
                raise ValueError(f"steps {writers[name]} and {index} both write {name!r}")
            writers[name] = index
    for index, step in enumerate(steps):
        for name in step.reads:
            if writers.get(name, -1) >= index:
                raise ValueError(f"step {index} reads {name!r} before step {writers[name]} writes it")
    return writers
